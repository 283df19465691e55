"""Finds what stands out in a picture, with no model.

The measure is the image signature (Hou, Harel and Koch, 2012): keeping only the signs of a
picture's cosine transform leaves its sparse foreground, and removes what repeats or is smooth.
"""

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.imaging.resize import centred

_SIDE = 64
_BLUR = 0.045 * _SIDE
_CENTRE_SPREAD = 0.35  # photographers aim at their subject; as a share of the side


def saliency(pixels: Array) -> Array:
    """A (64, 64) map over the whole BGR picture; all 0 if that is blank."""
    # Whole factors are several times quicker to average.
    coarse = cv2.resize(pixels, (4 * _SIDE, 4 * _SIDE), interpolation=cv2.INTER_LINEAR)
    small = cv2.resize(coarse, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    energy = np.zeros((_SIDE, _SIDE), np.float32)
    for channel in cv2.split(cv2.cvtColor(small, cv2.COLOR_BGR2Lab).astype(np.float32)):
        spectrum = cv2.dct(channel - channel.mean())
        energy += cv2.idct(np.sign(spectrum) * (np.abs(spectrum) > 0.5)) ** 2
    return cv2.GaussianBlur(energy, (0, 0), _BLUR)


def salient_corner(pixels: Array, resized: Pair, size: Pair) -> Pair:
    """Where a window of `size` keeps most of what stands out, once the picture is `resized`."""
    weights = saliency(pixels).astype(np.float64) ** 2
    if not weights.any():
        return centred(resized, size)
    top, left = (_best_start(weights.sum(1 - axis), resized[axis], size[axis]) for axis in (0, 1))
    return top, left


def _best_start(profile: Array, side: int, window: int) -> int:
    places = (np.arange(_SIDE) + 0.5) / _SIDE - 0.5
    weights = profile * np.exp(-0.5 * (places / _CENTRE_SPREAD) ** 2)
    edges, sums = np.linspace(0, side, _SIDE + 1), np.concatenate(([0], np.cumsum(weights)))
    starts = np.arange(0, side - window + 1, 1 + side // 8192)
    kept = np.interp(starts + window, edges, sums) - np.interp(starts, edges, sums)
    # Of the windows that keep nearly the most, the middle one leaves the subject a margin.
    good = starts[kept >= 0.98 * kept.max()]
    return int(good[len(good) // 2])
