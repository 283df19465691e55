"""The `gaussian_blur` transform, as torchvision's."""

import math
from typing import Annotated

import numpy as np
import pydantic

from batchwell_service.base.options import overridable
from batchwell_service.data import draws, kinds
from batchwell_service.transforms.base import Range, TransformOptions, ranging
from batchwell_service.transforms.canvas import Canvas, PictureTransform


class GaussianBlurOptions(TransformOptions):
    sigma: Annotated[Range, *ranging(0.01, 50)] = overridable((0.1, 2))
    kernel_size: int | None = overridable(None, ge=1, le=301)

    @pydantic.field_validator("kernel_size")
    @classmethod
    def _is_odd(cls, size: int | None) -> int | None:
        if size and size % 2 == 0:
            raise ValueError("it should be odd")
        return size


class GaussianBlur(PictureTransform):
    options_type = GaussianBlurOptions

    def draw(self, rng: np.random.Generator) -> float:
        return draws.uniform(rng, *self.options.sigma)

    def paint(self, canvas: Canvas, drawn: float) -> None:
        from batchwell_service.transforms.kernels.planes import blurred

        # Weights beyond three sigmas change no level.
        if reach := min(math.floor(3 * drawn + 0.25), (self.options.kernel_size or 999) // 2):
            canvas.replace(blurred(canvas.own_planes(), float(drawn), reach))

    def warm_up(self) -> None:
        self.paint(Canvas(np.zeros((3, 3, 3), np.uint8), kinds.Picture()), 1.0)
