"""The `color_jitter` transform, as torchvision's: four changes in a random order."""

from typing import Annotated

import numpy as np

from batchwell_service.base.options import overridable
from batchwell_service.data import draws
from batchwell_service.transforms import colors
from batchwell_service.transforms.base import Range, TransformOptions, ranging
from batchwell_service.transforms.canvas import Canvas, PictureTransform

_Factor = Annotated[Range, *ranging(0, 100, around=1)]
_UNCHANGED = {"brightness": (1, 1), "contrast": (1, 1), "saturation": (1, 1), "hue": (0, 0)}


class ColorJitterOptions(TransformOptions):
    brightness: _Factor = overridable(0)
    contrast: _Factor = overridable(0)
    saturation: _Factor = overridable(0)
    hue: Annotated[Range, *ranging(-0.5, 0.5, around=0)] = overridable(0)


class ColorJitter(PictureTransform):
    options_type = ColorJitterOptions

    def draw(self, rng: np.random.Generator) -> list[tuple[str, float]]:
        ranges = [
            (name, getattr(self.options, name)) for name in draws.shuffled(rng, [*_UNCHANGED])
        ]
        return [(name, draws.uniform(rng, *it)) for name, it in ranges if it != _UNCHANGED[name]]

    def paint(self, canvas: Canvas, drawn: list[tuple[str, float]]) -> None:
        for name, value in drawn:
            getattr(colors, name)(canvas, value)

    def warm_up(self) -> None:
        colors.warm_up()
