"""The option `paired` of a source."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic

from batchwell_service.base.options import Color, DataLocation, Options

PAIRABLE = ("folder", "tar", "lmdb", "table", "python")
_TAKEN = (
    *("image", "index", "valid", "path", "label", "caption", "source", "transform", "fields"),
    *("views", "original_size", "crop_top_left", "target_size"),
)
_Id = Annotated[int, pydantic.Field(ge=-(2**31), lt=2**31)]


def _voc_color(number: int) -> list[int]:
    """The id's bits are dealt to red, green and blue in turn, from the top bit of each."""
    return [sum((number >> 3 * bit + part & 1) << 7 - bit for bit in range(3)) for part in range(3)]


def _by_id(value: Any) -> Any:
    if value == "voc":
        return {number: _voc_color(number) for number in range(256)}

    def color(written: Any) -> Any:
        is_hex = isinstance(written, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", written)
        return tuple(bytes.fromhex(written[1:])) if is_hex else written

    pairs = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    return {key: color(each) for key, each in pairs.items()} if isinstance(pairs, dict) else value


class Partner(Options):
    kind: Literal["image", "mask", "depth"]
    path: DataLocation | None = None
    field: str | None = pydantic.Field(None, coerce_numbers_to_str=True)
    match: str | None = None
    pattern: str | None = None
    skip_missing: bool = False
    colors: Annotated[dict[_Id, Color] | None, pydantic.BeforeValidator(_by_id)] = None
    ignore_id: _Id | None = None

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.field and (self.match or self.pattern):
            raise ValueError("'field' names the partner itself; remove 'match' and 'pattern'")
        stars = {(each or "*").count("*") for each in (self.match, self.pattern)}
        if len(stars) > 1 or 0 in stars:
            raise ValueError(
                "'match' and 'pattern' need as many stars as each other, and at least one, as in "
                "match: 'image_*', pattern: 'gt_*'"
            )
        if self.kind != "mask" and {"colors", "ignore_id"} & self.model_fields_set:
            raise ValueError("'colors' and 'ignore_id' are for 'kind: mask'; remove them")
        if self.colors is not None and not 0 < len(set(self.colors.values())) == len(self.colors):
            raise ValueError("'colors' should give each id a colour of its own")
        return self


class PairedOptions(Options):
    paired: dict[str, Partner]

    @pydantic.field_validator("paired", mode="before")
    @classmethod
    def _each_by_its_name(cls, paired: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(paired, dict) or not paired:
            raise ValueError("it should name each partner, as in {mask: {path: masks, kind: mask}}")
        for name in (name for name in paired if name in _TAKEN):
            raise ValueError(f"a batch has its own {name!r}; give the partner another name")
        folder = (info.context or {}).get("folder")
        return {
            name: Partner.parse(each, f"paired.{name}", folder) for name, each in paired.items()
        }
