"""The captions recipe's options."""

from typing import Literal, Self

import pydantic

from batchwell_service.base.options import DataPath, overridable
from batchwell_service.data.tokenizer import TokenizerName
from batchwell_service.recipes.base import RecipeOptions


class CaptionsOptions(RecipeOptions):
    vocab: DataPath | None = None
    tokenizer: TokenizerName | None = None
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
