"""The `rand_augment` transform, as timm's `rand-m9-mstd0.5-inc1`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell_service.base.options import Color, overridable
from batchwell_service.data import draws
from batchwell_service.transforms.base import Setting
from batchwell_service.transforms.moving import Filter
from batchwell_service.transforms.policy import GEOMETRIC, Operation, Policy, PolicyOptions

# From a strength of -1 to 1, whose sign is drawn, to the operation's number.
_OPERATIONS: dict[str, Callable[[float], float]] = {
    **dict.fromkeys(["autocontrast", "equalize", "invert"], lambda _: 0),
    "posterize": lambda strength: 4 - int(4 * abs(strength)),
    "solarize": lambda strength: 256 - int(256 * abs(strength)),
    "solarize_add": lambda strength: int(110 * abs(strength)),
    **dict.fromkeys(["saturation", "contrast", "brightness", "sharpness"], lambda it: 1 + 0.9 * it),
    "rotate": lambda strength: 30 * strength,
    **dict.fromkeys(["shear_x", "shear_y"], lambda strength: 0.3 * strength),
    **dict.fromkeys(["translate_x", "translate_y"], lambda strength: 0.45 * strength),
}


class RandAugmentOptions(PolicyOptions):
    ops: int = overridable(2, ge=0, le=16)
    magnitude: float = overridable(9, ge=0, le=10)
    magnitude_std: float = overridable(0.5, ge=0, le=100)
    op_probability: float = overridable(0.5, ge=0, le=1)
    interpolation: Filter = overridable("bicubic")
    fill: Color | None = overridable(None)


class RandAugment(Policy):
    options_type = RandAugmentOptions

    def __init__(self, options: RandAugmentOptions, setting: Setting) -> None:
        super().__init__(options, setting)
        self._names = [name for name in _OPERATIONS if options.geometric or name not in GEOMETRIC]
        levels = self.normalization()
        mean: Any = (
            (128,) * 3 if levels is None else levels[0].round().clip(0, 255).astype(int).tolist()
        )
        self.fill = options.fill or tuple(mean)

    def draw(self, rng: np.random.Generator) -> list[Operation]:
        options, drawn = self.options, []
        for _ in range(options.ops):
            name = self._names[draws.integer(rng, 0, len(self._names) - 1)]
            level = options.magnitude + options.magnitude_std * draws.truncated_normal(rng, 6)
            strength = min(max(level / 10, 0), 1) * (-1 if draws.chance(rng, 0.5) else 1)
            if draws.chance(rng, options.op_probability):
                drawn.append((name, _OPERATIONS[name](strength)))
        return drawn

    def pixels(self, value: float, side: int) -> float:
        return -value * side
