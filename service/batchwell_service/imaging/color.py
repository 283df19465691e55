"""Colour augmentation."""

import cv2
import numpy as np

from batchwell._wire.batch import Array

_LEVELS = np.arange(256)
_HUES = 180  # OpenCV's hue unit is two degrees


def shift_hsv(bgr: Array, hue: int, saturation: int, value: int) -> None:
    """In place. Hue wraps around; the others stop at their ends."""
    columns = ((_LEVELS + hue) % _HUES, _LEVELS + saturation, _LEVELS + value)
    table = np.clip(np.stack(columns, axis=1), 0, 255).astype(np.uint8)
    cv2.cvtColor(bgr, cv2.COLOR_BGR2HSV, bgr)
    cv2.LUT(bgr, table[None], bgr)
    cv2.cvtColor(bgr, cv2.COLOR_HSV2BGR, bgr)
