"""The `random_erasing` transform, as torchvision's: a box of one colour, or of noise."""

import math
from typing import Annotated, Literal

import cv2
import numpy as np

from batchwell_service.base.options import Color, overridable
from batchwell_service.data import draws
from batchwell_service.transforms import colors
from batchwell_service.transforms.base import Range, TransformOptions, ranging
from batchwell_service.transforms.canvas import Canvas, PictureTransform

_TRIES = 10


class RandomErasingOptions(TransformOptions):
    scale: Annotated[Range, *ranging(0, 1)] = overridable((0.02, 0.33))
    ratio: Annotated[Range, *ranging(0.01, 100)] = overridable((0.3, 3.3))
    value: Literal["mean", "random"] | Color = overridable(0)


class RandomErasing(PictureTransform):
    options_type = RandomErasingOptions

    def draw(self, rng: np.random.Generator) -> np.random.Generator:
        return rng  # the box depends on the picture's size

    def box(self, rng: np.random.Generator, size: tuple[int, int]) -> tuple[int, ...] | None:
        """Top, left, height and width."""
        for _ in range(_TRIES):
            area = size[0] * size[1] * draws.uniform(rng, *self.options.scale)
            ratio = math.exp(draws.uniform(rng, *map(math.log, self.options.ratio)))
            height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < height < size[0] and 0 < width < size[1]:
                top = draws.integer(rng, 0, size[0] - height)
                left = draws.integer(rng, 0, size[1] - width)
                return top, left, height, width
        return None

    def paint(self, canvas: Canvas, drawn: np.random.Generator) -> None:
        if not (box := self.box(drawn, canvas.size)):
            return
        (top, left, height, width), value, levels = box, self.options.value, self.normalization()
        erased = canvas.own_planes()[:, top : top + height, left : left + width]
        if value == "random":
            noise = colors.random_levels(draws.seed(drawn), (height, width))
            for at, (mean, std) in enumerate(() if levels is None else levels.T.tolist()):
                cv2.LUT(noise[at], colors.normal_levels(mean, std), noise[at])
            erased[:] = noise
        else:
            color = value if value != "mean" else 128 if levels is None else levels[0].round()
            erased[:] = np.reshape(np.clip(color, 0, 255), (-1, 1, 1))
