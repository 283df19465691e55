"""The `openpose` recipe's options. docs/pose.md explains each."""

from typing import Literal, Self

import pydantic

from batchwell_service.base.options import Color, Mean, Size, overridable
from batchwell_service.recipes.base import PictureOptions


class OpenPoseOptions(PictureOptions):
    min_keypoints: int = pydantic.Field(5, ge=1)
    min_area: float = pydantic.Field(1024, ge=0)
    keep_empty: bool = False

    size: Size = overridable(368)
    stride: int = overridable(8, ge=1)
    heatmap_sigma: float = overridable(7, ge=0.01, le=8192)
    paf_sigma: float = overridable(8, gt=0, le=8192)
    mask_dilation: int = overridable(16, ge=0, le=512)

    min_box_size: float = overridable(64, gt=0)
    max_box_size: float = overridable(512, gt=0)
    min_scale: float = overridable(0.5, ge=0.01, le=100)
    max_scale: float = overridable(2.0, ge=0.01, le=100)
    max_rotation: float = overridable(40, ge=0, le=180)
    max_offset: float = overridable(40, ge=0, le=8192)
    flip_probability: float = overridable(0.5, ge=0, le=1)
    color_probability: float = overridable(0.5, ge=0, le=1)
    max_hue_shift: int = overridable(10, ge=0, le=90)
    max_saturation_shift: int = overridable(40, ge=0, le=255)
    max_value_shift: int = overridable(30, ge=0, le=255)

    padding: Color = overridable(127)
    channel_order: Literal["bgr", "rgb"] = overridable("bgr")
    mean: Mean = overridable(0.5)

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.stride > min(self.size):
            raise ValueError(f"stride {self.stride} is over size {min(self.size)}; lower it")
        if self.min_scale > self.max_scale:
            raise ValueError(f"min_scale {self.min_scale} is over max_scale {self.max_scale}")
        if self.grid[0] * self.grid[1] > 2048 * 2048:
            raise ValueError("the targets would have over 2048x2048 cells; raise stride")
        return self

    @property
    def grid(self) -> tuple[int, int]:
        return self.size[0] // self.stride, self.size[1] // self.stride
