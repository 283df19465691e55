"""The `vflip` transform: the picture upside down."""

import cv2

from batchwell_service.data.imaging.resize import covering
from batchwell_service.transforms.base import Sample
from batchwell_service.transforms.moving import MovingTransform, about, middle_of


class Vflip(MovingTransform):
    is_mirror = True

    def change(self, sample: Sample, drawn: None) -> Sample:
        size = sample["image"].size
        if "crop_top_left" in self.setting.field_kinds:  # it counts from the top after any flip
            (top, left), (height, _) = (
                sample["crop_top_left"],
                covering(sample["original_size"], size),
            )
            sample = sample | {"crop_top_left": (height - size[0] - top, left)}
        matrix = about(middle_of(size), [[1, 0], [0, -1]])
        return self.moved(sample, matrix, lambda it: it.filter(lambda a, b: cv2.flip(a, 0, b)))
