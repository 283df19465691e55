"""The python source's options."""

from typing import Any, Self

import pydantic

from batchwell_service.base.options import DataPath, FieldNames, Options
from batchwell_service.sources.python.overridable import Overridable


class PythonOptions(Options):
    factory: str
    args: dict[str, Any] = pydantic.Field(default_factory=dict)
    paths: dict[str, DataPath] = pydantic.Field(default_factory=dict)
    overridable: Overridable = pydantic.Field(default_factory=dict)
    collate: str | None = None
    ragged: FieldNames = ()
    unrelated: FieldNames = ()
    image_field: int | str | None = None
    caption_field: str | None = pydantic.Field(None, coerce_numbers_to_str=True)
    _dataset: Any = None  # that the trial's scan has made, so that the factory runs only once there

    @pydantic.model_validator(mode="after")
    def _without_conflicts(self) -> Self:
        if both := sorted(self.args.keys() & self.paths.keys()):
            raise ValueError(f"{both[0]!r} is in both 'args' and 'paths'; remove one")
        if self.collate and self.ragged:
            raise ValueError("'ragged' is for the default collation; remove it or 'collate'")
        return self
