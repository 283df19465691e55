"""Converts features to the dtype in which they are sent."""

from typing import Any

import numpy as np

from batchwell.wire.batch import Array

_LARGEST_HALF = float(np.finfo(np.float16).max)


def converted(features: Array, dtype: np.dtype[Any]) -> Array:
    """Raises FloatingPointError where a number would become infinite."""
    if features.dtype == np.float32 and dtype == np.float16:
        import cv2  # it rounds as numpy does, with the processor's own instruction

        line = features.reshape(1, -1)
        is_able = cv2.getVersionMajor() >= 5 and line.size > 4  # it takes less for a colour
        if is_able and cv2.norm(line, cv2.NORM_INF) <= _LARGEST_HALF:
            return cv2.multiply(line, 1.0, dtype=cv2.CV_16F).reshape(features.shape)
    with np.errstate(over="raise"):
        return features.astype(dtype, copy=False)
