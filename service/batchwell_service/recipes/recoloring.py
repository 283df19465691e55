"""The pose recipes' colour augmentation."""

from typing import Protocol

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data import draws

HsvShift = tuple[int, int, int]


class ColorOptions(Protocol):
    @property
    def color_probability(self) -> float: ...
    @property
    def max_hue_shift(self) -> int: ...
    @property
    def max_saturation_shift(self) -> int: ...
    @property
    def max_value_shift(self) -> int: ...


def draw_hsv_shift(options: ColorOptions, rng: np.random.Generator) -> HsvShift | None:
    is_recolored = draws.chance(rng, options.color_probability)
    limits = (options.max_hue_shift, options.max_saturation_shift, options.max_value_shift)
    hue, saturation, value = (draws.integer(rng, -limit, limit) for limit in limits)
    return (hue, saturation, value) if is_recolored else None


def recolor(bgr_planes: Array, shift: HsvShift | None) -> None:
    if shift:
        from batchwell_service.data.imaging.color import shift_hsv

        shift_hsv(bgr_planes, *shift)


def warm_up_recoloring() -> None:
    recolor(np.zeros((3, 1, 1), np.uint8), (0, 0, 0))
