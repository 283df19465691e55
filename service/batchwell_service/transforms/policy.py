"""What `rand_augment` and `trivial_augment` share: operations by name, each with one number."""

import math

from batchwell_service.base.options import overridable
from batchwell_service.data.imaging.warp import scaled_rotation
from batchwell_service.data.items import Color
from batchwell_service.transforms import colors
from batchwell_service.transforms.base import Sample, TransformOptions
from batchwell_service.transforms.moving import MovingTransform, about, middle_of

Operation = tuple[str, float]
GEOMETRIC = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
_CORNER = (-0.5, -0.5)


class PolicyOptions(TransformOptions):
    geometric: bool = overridable(True)


class Policy(MovingTransform):
    """Its `draw` gives a list of operations. Those not geometric are functions of `colors`."""

    advice = "set 'geometric: false' to keep only its colour operations"
    fill: Color
    fades = 0

    def change(self, sample: Sample, drawn: list[Operation]) -> Sample:
        for name, value in drawn:
            if name not in GEOMETRIC:
                getattr(colors, name)(sample["image"], value)
                continue
            size = sample["image"].size
            if name == "rotate":
                matrix = about(middle_of(size), scaled_rotation(1, value))
            elif name.startswith("shear"):
                x, y = (-value, 0) if name == "shear_x" else (0, -value)
                matrix = about(_CORNER, [[1, x], [y, 1]])
            else:
                is_across = name == "translate_x"
                pixels = self.pixels(value, size[is_across])
                matrix = about(_CORNER, [[1, 0], [0, 1]], (pixels, 0) if is_across else (0, pixels))
            sample = self.warped(sample, matrix, self.options.interpolation, self.fill, self.fades)
        return sample

    def pixels(self, value: float, side: int) -> float:
        """How far a translation by `value` takes the picture along a side."""
        return math.trunc(value)

    def warm_up(self) -> None:
        super().warm_up()
        colors.warm_up()
