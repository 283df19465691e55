"""The python source's options."""

from typing import Annotated, Any, Self

import pydantic

from batchwell_service.options import DataPath, Options


def _field_paths(value: Any) -> Any:
    return [str(each) for each in (value if isinstance(value, list | tuple) else [value])]


class PythonOptions(Options):
    factory: str
    args: dict[str, Any] = pydantic.Field(default_factory=dict)
    paths: dict[str, DataPath] = pydantic.Field(default_factory=dict)
    collate: str | None = None
    ragged: Annotated[tuple[str, ...], pydantic.BeforeValidator(_field_paths)] = ()
    image_field: int | str | None = None

    @pydantic.model_validator(mode="after")
    def _without_conflicts(self) -> Self:
        if both := sorted(self.args.keys() & self.paths.keys()):
            raise ValueError(f"{both[0]!r} is in both 'args' and 'paths'; remove one")
        if self.collate and self.ragged:
            raise ValueError("'ragged' is for the default collation; remove it or 'collate'")
        return self
