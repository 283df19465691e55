"""The `vflip` transform: the picture upside down."""

import cv2

from batchwell_service.transforms.base import Sample
from batchwell_service.transforms.moving import MovingTransform, about, middle_of


class Vflip(MovingTransform):
    is_mirror = True

    def change(self, sample: Sample, drawn: None) -> Sample:
        matrix = about(middle_of(sample["image"].size), [[1, 0], [0, -1]])
        return self.moved(sample, matrix, lambda it: it.filter(lambda a, b: cv2.flip(a, 0, b)))
