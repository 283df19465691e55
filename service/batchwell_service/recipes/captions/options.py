"""The captions recipe's options."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from batchwell_service.base.options import DataPath, overridable
from batchwell_service.recipes.base import RecipeOptions


def _path_or_hub_name(value: Any, info: pydantic.ValidationInfo) -> Any:
    if not isinstance(value, str) or not (folder := (info.context or {}).get("folder")):
        return value
    path = Path(folder, os.path.expanduser(value))
    is_path = value.startswith((".", "/", "~")) or value.endswith(".json") or path.exists()
    return path if is_path else value


class CaptionsOptions(RecipeOptions):
    vocab: DataPath | None = None
    tokenizer: Annotated[str | Path | None, pydantic.BeforeValidator(_path_or_hub_name)] = None
    max_length: int | None = pydantic.Field(None, ge=3)
    dtype: Literal["float32", "float16", "stored"] = overridable("float32")
    length_groups: int = overridable(1, ge=1, le=1024)

    @pydantic.model_validator(mode="after")
    def _has_one_way_to_tokenise(self) -> Self:
        if (self.vocab is None) == (self.tokenizer is None):
            raise ValueError(
                "give either 'vocab', a file that `batchwell vocab` can build, or 'tokenizer'"
            )
        return self
