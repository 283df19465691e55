"""The `solarize` transform: inverts the levels from a threshold on."""

from typing import Annotated

import numpy as np

from batchwell_service.base.options import overridable
from batchwell_service.data import draws
from batchwell_service.transforms import colors
from batchwell_service.transforms.base import Range, TransformOptions, ranging
from batchwell_service.transforms.canvas import Canvas, PictureTransform


class SolarizeOptions(TransformOptions):
    threshold: Annotated[Range, *ranging(0, 256)] = overridable(128)


class Solarize(PictureTransform):
    options_type = SolarizeOptions

    def draw(self, rng: np.random.Generator) -> float:
        return draws.uniform(rng, *self.options.threshold)

    def paint(self, canvas: Canvas, drawn: float) -> None:
        colors.solarize(canvas, drawn)
