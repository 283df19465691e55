"""The recipe of a pipeline that names none: the source's own samples, with nothing added."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.selection import Selection
from batchwell_service.data.stacking import stack
from batchwell_service.recipes.base import Recipe, RecipeOptions


class SamplesRecipe(Recipe):
    def __init__(self, options: RecipeOptions, source: Any) -> None:
        if not hasattr(source, "__getitem__"):
            raise InvalidInput("this source has no samples of its own; name another recipe")
        self._source = source
        self.selection = Selection.of(len(source))

    def make(self, row: int, rng: np.random.Generator) -> Any:
        return self._source[row]

    def collate(self, samples: Sequence[Any], rows: Array, valid: Array) -> Any:
        own = getattr(self._source, "collate", None)
        return own(samples, rows, self.list_fields) if own else stack(samples, (), self.list_fields)
