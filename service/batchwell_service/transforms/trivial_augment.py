"""The `trivial_augment` transform, as torchvision's TrivialAugmentWide."""

from collections.abc import Callable

import numpy as np

from batchwell_service.base.options import Color, overridable
from batchwell_service.data import draws
from batchwell_service.transforms.base import Setting
from batchwell_service.transforms.moving import Filter
from batchwell_service.transforms.policy import GEOMETRIC, Operation, Policy, PolicyOptions

_STEPS = 30
# From a strength of -1 to 1, whose sign is drawn, to the operation's number.
_OPERATIONS: dict[str, Callable[[float], float]] = {
    **dict.fromkeys(["identity", "autocontrast", "equalize"], lambda _: 0),
    "posterize": lambda strength: round(8 - round(_STEPS * abs(strength)) / 5),
    "solarize": lambda strength: 255 * (1 - abs(strength)),
    **dict.fromkeys(
        ["saturation", "contrast", "brightness", "sharpness"], lambda it: 1 + 0.99 * it
    ),
    "rotate": lambda strength: 135 * strength,
    **dict.fromkeys(["shear_x", "shear_y"], lambda strength: 0.99 * strength),
    **dict.fromkeys(["translate_x", "translate_y"], lambda strength: 32 * strength),
}


class TrivialAugmentOptions(PolicyOptions):
    interpolation: Filter = overridable("nearest")
    fill: Color = overridable(0)


class TrivialAugment(Policy):
    options_type = TrivialAugmentOptions

    def __init__(self, options: TrivialAugmentOptions, setting: Setting) -> None:
        super().__init__(options, setting)
        self._names = [name for name in _OPERATIONS if options.geometric or name not in GEOMETRIC]
        self.fill, self.fades = options.fill, 1 + any(options.fill)

    def draw(self, rng: np.random.Generator) -> list[Operation]:
        name = self._names[draws.integer(rng, 0, len(self._names) - 1)]
        strength = draws.integer(rng, 0, _STEPS) / _STEPS * (-1 if draws.chance(rng, 0.5) else 1)
        return [] if name == "identity" else [(name, _OPERATIONS[name](strength))]
