"""The pose recipes' colour augmentation, whose options they take as their own."""

from typing import Any

import numpy as np

from batchwell_service.data import draws
from batchwell_service.transforms.base import Transform

Shift = tuple[int, int, int]


class HsvShift(Transform):
    """It works in place, on planes that the recipe has just made."""

    def draw(self, rng: np.random.Generator) -> Shift | None:
        options = self.options
        is_recolored = draws.chance(rng, options.color_probability)
        limits = (options.max_hue_shift, options.max_saturation_shift, options.max_value_shift)
        hue, saturation, value = (draws.integer(rng, -limit, limit) for limit in limits)
        return (hue, saturation, value) if is_recolored else None

    def apply(self, sample: dict[str, Any], drawn: Shift | None) -> dict[str, Any]:
        if drawn:
            from batchwell_service.data.imaging.color import shift_hsv

            shift_hsv(sample["image"][:: 1 if self.options.channel_order == "bgr" else -1], *drawn)
        return sample
