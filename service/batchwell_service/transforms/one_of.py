"""The `one_of` transform: runs one of its entries, each as often as any other."""

from typing import Any

import numpy as np
import pydantic

from batchwell_service.data import draws
from batchwell_service.transforms.base import Entries, Transform, TransformOptions


class OneOfOptions(TransformOptions):
    transforms: Entries = pydantic.Field(min_length=1)


class OneOf(Transform):
    options_type = OneOfOptions
    takes_canvas = True  # its entries see to that

    def draw(self, rng: np.random.Generator) -> tuple[int, np.random.Generator]:
        return draws.integer(rng, 0, len(self.setting.inner) - 1), rng

    def apply(self, sample: Any, drawn: tuple[int, np.random.Generator]) -> Any:
        return self.setting.inner[drawn[0]](sample, drawn[1])
