"""The `buckets` recipe's options. docs/images.md explains each."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from batchwell_service.base.options import Size, as_list, overridable
from batchwell_service.recipes.photos import PhotoOptions

MAX_SIDE = 8192
_MAX_RATIO = 32


def _ratio(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"([\d.]+) *[:/] *([\d.]+)", value)):
        width, height = map(float, match.groups())
        value = width / height if height else 0
    if isinstance(value, int | float) and not 1 / _MAX_RATIO <= value <= _MAX_RATIO:
        raise ValueError(f"a ratio is from 1/{_MAX_RATIO} to {_MAX_RATIO}; write it like 16/9")
    return value


_Ratios = Annotated[
    tuple[Annotated[float, BeforeValidator(_ratio), Field(gt=0)], ...],
    BeforeValidator(as_list),
    Field(min_length=1, max_length=256),
]
_Densities = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_SIDE**2)], ...],
    BeforeValidator(as_list),
    Field(min_length=1, max_length=16),
]
_Sizes = Annotated[tuple[Size, ...], Field(min_length=1, max_length=1024)]


class BucketsOptions(PhotoOptions):
    # Three ways to say which buckets there are.
    density: _Densities | None = None
    ratios: _Ratios | None = None
    reverse_list: bool = True

    buckets: _Sizes | None = None

    resolution: Size | None = None
    min_side: int | None = Field(None, ge=1, le=MAX_SIDE)
    max_side: int | None = Field(None, ge=1, le=MAX_SIDE)

    factor: int | None = Field(None, ge=1, le=1024)
    upscale: bool = True

    leftovers: Literal["merge", "pad", "drop"] = overridable("merge")
    max_crop: float = overridable(0.3, ge=0, le=1)
    same_shape: bool = overridable(True)
    p_random_ratio: float = overridable(0.0, ge=0, le=1)

    crop: Literal["center", "random", "smart"] = overridable("random")
    randomize_p: float = overridable(0.3, ge=0, le=1)
    randomize_q: float = overridable(0.2, ge=0, le=1)

    caption_dropout: float = overridable(0.0, ge=0, le=1)
    shuffle_tags: bool = overridable(False)
    keep_tokens: int = overridable(0, ge=0)
    tag_separator: str = overridable(",", min_length=1)

    @pydantic.field_validator("buckets", mode="before")
    @classmethod
    def _refuse_a_bare_pair(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and not all(isinstance(v, list | tuple) for v in value):
            raise ValueError("it should list [height, width] pairs, like [[512, 768], [640, 640]]")
        return value

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        ways = {
            "density" if self.density else "ratios": self.density or self.ratios,
            "buckets": self.buckets,
            "resolution": self.resolution,
        }
        if len(given := [name for name, value in ways.items() if value]) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both choose the buckets; remove one")
        if (self.min_side or self.max_side) and not self.resolution:
            raise ValueError("min_side and max_side need a resolution; add it, or remove them")
        for size in self.buckets or ():
            if self.factor and (size[0] % self.factor or size[1] % self.factor):
                raise ValueError(f"the bucket {list(size)} is no multiple of factor {self.factor}")
        return self

    @property
    def step(self) -> int:
        """What computed sides are a multiple of."""
        return self.factor or (64 if self.resolution else 8)
