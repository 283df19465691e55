"""The `topdown` recipe's options. The defaults are mmpose's; docs/topdown.md explains each."""

from typing import Annotated, Literal, Self

import pydantic

from batchwell_service.base.options import Color, Mean, Size, Std, both_sides, overridable
from batchwell_service.data.poses.skeleton import Name
from batchwell_service.recipes.base import PictureOptions

_Sigma = Annotated[float, pydantic.Field(ge=0.1, le=1024)]
_Sigmas = Annotated[tuple[_Sigma, _Sigma], pydantic.BeforeValidator(both_sides)]
_Weight = Annotated[float, pydantic.Field(ge=0, le=1e6)]
_HEATMAP_SIGMA, _SIMCC_SIGMA = 2.0, 6.0


class TopDownOptions(PictureOptions):
    min_keypoints: int = pydantic.Field(1, ge=1)
    min_area: float | None = pydantic.Field(None, ge=0)
    min_box_score: float | None = None

    size: Size = overridable((256, 192))
    box_padding: float = overridable(1.25, gt=0, le=100)
    min_box_size: float = overridable(8, ge=1, le=8192)

    target: Literal["msra", "udp", "simcc", "none"] = overridable("msra")
    sigma: _Sigmas | None = overridable(None)
    stride: int = overridable(4, ge=1)
    unbiased: bool = overridable(False)
    simcc_split_ratio: float = overridable(2.0, ge=0.1, le=16)
    simcc_normalize: bool = overridable(True)
    simcc_smoothing: Literal["gaussian", "standard"] = overridable("gaussian")
    label_smoothing: float = overridable(0, ge=0, lt=1)
    joint_weights: dict[str, _Weight] | list[_Weight] = overridable({})

    flip_probability: float = overridable(0.5, ge=0, le=1)
    half_body_probability: float = overridable(0.3, ge=0, le=1)
    half_body_min_keypoints: int = overridable(9, ge=0)
    half_body_padding: float = overridable(1.5, gt=0, le=100)
    upper_body_probability: float = overridable(0.7, ge=0, le=1)
    lower_body: list[Name] | None = overridable(None)
    shift_probability: float = overridable(0.3, ge=0, le=1)
    max_shift: float = overridable(0.16, ge=0, le=10)
    scale_probability: float = overridable(1.0, ge=0, le=1)
    min_scale: float = overridable(0.5, ge=0.01, le=100)
    max_scale: float = overridable(1.5, ge=0.01, le=100)
    rotation_probability: float = overridable(0.6, ge=0, le=1)
    max_rotation: float = overridable(80, ge=0, le=180)
    color_probability: float = overridable(0, ge=0, le=1)
    max_hue_shift: int = overridable(5, ge=0, le=90)
    max_saturation_shift: int = overridable(30, ge=0, le=255)
    max_value_shift: int = overridable(30, ge=0, le=255)

    antialias: bool = overridable(False)
    padding: Color = overridable(0)
    mean: Mean = overridable((0.485, 0.456, 0.406))
    std: Std = overridable((0.229, 0.224, 0.225))

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.min_scale > self.max_scale:
            raise ValueError(f"min_scale {self.min_scale} is over max_scale {self.max_scale}")
        if self.unbiased and self.target != "msra":
            raise ValueError(f"unbiased is for target msra, not {self.target}; remove it")
        if self.label_smoothing and self.simcc_smoothing != "standard":
            raise ValueError("label_smoothing needs simcc_smoothing: standard")
        if self.target == "simcc" and min(self.bins) < 2:
            raise ValueError("an axis would have under 2 bins; raise size or simcc_split_ratio")
        if self.target in ("msra", "udp"):
            if min(self.grid) < 2:
                raise ValueError(f"stride {self.stride} is over half of size; lower it")
            if self.grid[0] * self.grid[1] > 2048 * 2048:
                raise ValueError("the heatmaps would have over 2048x2048 cells; raise stride")
            if self.sigmas[0] != self.sigmas[1]:
                raise ValueError("only target simcc takes a sigma for each axis; give one number")
        return self

    @property
    def sigmas(self) -> tuple[float, float]:
        """For x and y, in cells or bins."""
        default = _SIMCC_SIGMA if self.target == "simcc" else _HEATMAP_SIGMA
        return self.sigma or (default, default)

    @property
    def grid(self) -> tuple[int, int]:
        return self.size[0] // self.stride, self.size[1] // self.stride

    @property
    def bins(self) -> tuple[int, int]:
        """SimCC's, for y and x."""
        height, width = self.size
        return round(height * self.simcc_split_ratio), round(width * self.simcc_split_ratio)
