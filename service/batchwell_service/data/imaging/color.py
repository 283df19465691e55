"""Colour augmentation."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import kernel

f32 = np.float32  # constants must be float32 too, or half as many pixels fit a vector


@kernel
def _level(sextant: np.float32, value: np.float32, chroma: np.float32) -> np.uint8:
    sextant -= f32(6) * np.floor(sextant * f32(1 / 6))
    share = max(min(min(sextant, f32(4) - sextant), f32(1)), f32(0))
    return np.uint8(np.int32(value - chroma * share + f32(0.5)))


@kernel
def _shift(blue: Array, green: Array, red: Array, shifts: Array) -> None:
    hue_shift, saturation_shift, value_shift = shifts[0], shifts[1], shifts[2]
    for at in range(len(blue)):
        b, g, r = f32(blue[at]), f32(green[at]), f32(red[at])
        value = max(max(b, g), r)
        chroma = value - min(min(b, g), r)
        slope = g - b if value == r else (b - r if value == g else r - g)
        sextant = f32(0) if value == r else (f32(2) if value == g else f32(4))
        hue = sextant + slope / max(chroma, f32(1)) + hue_shift
        saturation = max(min(chroma / max(value, f32(1)) + saturation_shift, f32(1)), f32(0))
        value = max(min(value + value_shift, f32(255)), f32(0))
        blue[at] = _level(hue + f32(1), value, value * saturation)
        green[at] = _level(hue + f32(3), value, value * saturation)
        red[at] = _level(hue + f32(5), value, value * saturation)


def shift_hsv(bgr_planes: Array, hue: float, saturation: int, value: int) -> None:
    """In place, in OpenCV's 8-bit units: hue in steps of two degrees, the others of 1/255.

    Hue wraps around; the others stop at their ends.
    """
    blue, green, red = (plane.reshape(-1) for plane in bgr_planes)
    _shift(blue, green, red, np.array([hue / 30, saturation / 255, value], np.float32))
