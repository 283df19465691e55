"""The recipe of a pipeline that names none: the source's own samples, with nothing added."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.selection import Selection
from batchwell_service.data.stacking import stack
from batchwell_service.recipes.base import Recipe, RecipeOptions


class SamplesRecipe(Recipe):
    def __init__(self, options: RecipeOptions, source: Any) -> None:
        self._source = source
        self.selection = Selection.of(len(source))

    def make(self, row: int, rng: np.random.Generator) -> Any:
        return self._source[row]

    def meta(self) -> dict[str, Any]:
        classes = self._source.set_facts().get("classes")
        return {"classes": classes} if classes else {}

    def collate(self, samples: Sequence[Any], rows: Array, valid: Array) -> Any:
        own = getattr(self._source, "collate", None)
        return own(samples, rows, self.list_fields) if own else stack(samples, (), self.list_fields)
