"""The `affine` transform, as torchvision's RandomAffine."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from batchwell_service.base.options import Color, both_sides, overridable
from batchwell_service.data import draws
from batchwell_service.data.imaging.warp import scaled_rotation
from batchwell_service.transforms.base import Range, Sample, TransformOptions, ranging
from batchwell_service.transforms.moving import Filter, MovingTransform, about, middle_of

_Share = Annotated[float, Field(ge=0, le=1)]


class AffineOptions(TransformOptions):
    degrees: Annotated[Range, *ranging(-360, 360, around=0)] = overridable(0)
    translate: Annotated[tuple[_Share, _Share], BeforeValidator(both_sides)] = overridable(0)
    scale: Annotated[Range, *ranging(0.01, 100)] = overridable(1)
    shear: Annotated[Range, *ranging(-85, 85, around=0)] = overridable(0)
    shear_y: Annotated[Range, *ranging(-85, 85, around=0)] = overridable(0)
    interpolation: Filter = overridable("nearest")
    fill: Color = overridable(0)


class Drawn(NamedTuple):
    degrees: float  # clockwise
    scale: float
    shear: float
    shear_y: float
    right: float  # as a share of the width
    down: float


class Affine(MovingTransform):
    options_type = AffineOptions

    def draw(self, rng: np.random.Generator) -> Drawn:
        options = self.options
        ranges = [options.degrees, options.scale, options.shear, options.shear_y]
        ranges += [(-share, share) for share in options.translate]
        return Drawn(*(draws.uniform(rng, *each) for each in ranges))

    def change(self, sample: Sample, drawn: Drawn) -> Sample:
        height, width = size = sample["image"].size
        x, y = (-math.tan(math.radians(angle)) for angle in (drawn.shear, drawn.shear_y))
        linear = scaled_rotation(drawn.scale, -drawn.degrees) @ [[1, 0], [y, 1]] @ [[1, x], [0, 1]]
        matrix = about(
            middle_of(size), linear, (round(drawn.right * width), round(drawn.down * height))
        )
        return self.warped(sample, matrix, self.options.interpolation, self.options.fill, fades=2)
