"""The `detection` recipe's options. docs/detection.md explains each."""

from typing import Annotated, Literal

from batchwell_service.base.class_names import ClassNames
from batchwell_service.base.options import Color, Size, overridable
from batchwell_service.recipes.base import PictureOptions
from batchwell_service.transforms.base import Range, ranging


class DetectionOptions(PictureOptions):
    classes: ClassNames = None

    size: Size = overridable(640)
    masks: bool = overridable(False)
    keypoints: bool = overridable(False)

    scale: Annotated[Range, *ranging(0.01, 16)] = overridable((0.5, 1.5))
    hflip: bool = overridable(True)
    mosaic: float = overridable(0, ge=0, le=1)
    min_box_size: float = overridable(1, ge=0, le=8192)
    min_visibility: float = overridable(0.1, ge=0, le=1)

    interpolation: Literal["bilinear", "bicubic", "lanczos"] = overridable("bilinear")
    padding: Color = overridable(114)
