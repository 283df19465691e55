"""The `jpeg` transform: the picture as it comes back from a JPEG file."""

from typing import Annotated

import cv2
import numpy as np
import simplejpeg

from batchwell_service.base.options import overridable
from batchwell_service.data import draws
from batchwell_service.data.imaging.warp import planes
from batchwell_service.transforms.base import TransformOptions, ranging
from batchwell_service.transforms.canvas import Canvas, PictureTransform


class JpegOptions(TransformOptions):
    quality: Annotated[tuple[int, int], *ranging(1, 100)] = overridable((30, 95))


class Jpeg(PictureTransform):
    options_type = JpegOptions

    def draw(self, rng: np.random.Generator) -> int:
        return draws.integer(rng, *self.options.quality)

    def paint(self, canvas: Canvas, drawn: int) -> None:
        data = simplejpeg.encode_jpeg(cv2.merge(list(canvas.planes())), drawn, "RGB", "420")
        canvas.replace(planes(simplejpeg.decode_jpeg(data, "RGB")))
