"""The `rotate90` transform: a number of quarter turns, anticlockwise."""

from typing import Annotated

import cv2
import numpy as np

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import overridable
from batchwell_service.data import draws
from batchwell_service.transforms.base import Sample, Setting, TransformOptions, ranging
from batchwell_service.transforms.moving import MovingTransform, about, middle_of

_KEEP_SHAPE = ((0, 0), (2, 2))
_CODES = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}
_NOT_SQUARE = (
    "a quarter turn would change the picture's shape; give rotate90 a picture of a square 'size', "
    "or set 'turns: 2'"
)


class Rotate90Options(TransformOptions):
    turns: Annotated[tuple[int, int], *ranging(0, 3)] = overridable((0, 3))


class Rotate90(MovingTransform):
    options_type = Rotate90Options

    def __init__(self, options: Rotate90Options, setting: Setting) -> None:
        super().__init__(options, setting)
        height, width = self.kind.shape[:2] if self.kind.layout == "hwc" else self.kind.shape[1:]
        if (not height or height != width) and options.turns not in _KEEP_SHAPE:
            raise InvalidInput(_NOT_SQUARE)

    def draw(self, rng: np.random.Generator) -> int:
        return draws.integer(rng, *self.options.turns)

    def change(self, sample: Sample, drawn: int) -> Sample:
        if self.options.turns not in _KEEP_SHAPE and len(set(sample["image"].size)) > 1:
            raise InvalidInput(_NOT_SQUARE)  # an earlier transform has changed it
        if not drawn:
            return sample
        linear, code = np.linalg.matrix_power([[0, 1], [-1, 0]], drawn), _CODES[drawn]
        matrix = about(middle_of(sample["image"].size), linear)
        return self.moved(sample, matrix, lambda it: it.filter(lambda a, b: cv2.rotate(a, code, b)))
