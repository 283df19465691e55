"""The `noise` transform: normal noise, drawn for each pixel and channel."""

from typing import Annotated

import cv2
import numpy as np

from batchwell_service.base.options import overridable
from batchwell_service.data import draws
from batchwell_service.transforms import colors
from batchwell_service.transforms.base import Range, TransformOptions, ranging
from batchwell_service.transforms.canvas import Canvas, PictureTransform


class NoiseOptions(TransformOptions):
    sigma: Annotated[Range, *ranging(0, 255)] = overridable((0, 10))


class Noise(PictureTransform):
    options_type = NoiseOptions

    def draw(self, rng: np.random.Generator) -> tuple[float, int]:
        return draws.uniform(rng, *self.options.sigma), draws.seed(rng)

    def paint(self, canvas: Canvas, drawn: tuple[float, int]) -> None:
        table = colors.normal_table(0, drawn[0])
        levels = colors.random_levels(drawn[1], canvas.size)
        for plane, own in zip(canvas.own_planes(), levels, strict=True):
            cv2.add(plane, cv2.LUT(own, table), plane, dtype=cv2.CV_8U)
