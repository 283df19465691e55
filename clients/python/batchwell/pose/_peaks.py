"""Finds every peak of a sample's heatmaps, to a fraction of a cell."""

import itertools

import numpy as np

from batchwell.wire.batch import Array

_FURTHEST_OUTSIDE = 2  # cells by which a peak on the map's edge may move outwards


def find_peaks(maps: Array, sigma: float, least: float, most: int) -> list[Array]:
    """For each of the (K, H, W) maps, (N, 3): x, y and height of its `most` highest peaks.

    x, y and the targets' `sigma` are in cells.
    """
    padded = np.pad(maps, ((0, 0), (1, 1), (1, 1)), constant_values=-np.inf)
    joint, y, x = np.nonzero(maps > least)
    heights = maps[joint, y, x]

    def beside(dx: int, dy: int) -> Array:
        values: Array = padded[joint, y + 1 + dy, x + 1 + dx]
        return values

    is_peak = np.ones(len(heights), bool)
    for dy, dx in itertools.product((-1, 0, 1), repeat=2):
        # Of equal neighbours, as around a joint midway between cells, the first is the peak.
        is_peak &= heights > beside(dx, dy) if (dy, dx) < (0, 0) else heights >= beside(dx, dy)
    kept = np.flatnonzero(is_peak)
    kept = kept[np.lexsort((-heights[kept], joint[kept]))]
    joint, y, x, heights = joint[kept], y[kept], x[kept], heights[kept]
    across = x + _step(beside(-1, 0), heights, beside(1, 0), sigma)
    down = y + _step(beside(0, -1), heights, beside(0, 1), sigma)
    ends = np.searchsorted(joint, np.arange(1, len(maps)))
    return [each[:most] for each in np.split(np.stack([across, down, heights], axis=1), ends)]


def _step(before: Array, top: Array, after: Array, sigma: float) -> Array:
    """From the middle value to the centre of the Gaussian through all three.

    Where a neighbour is off the map or not positive, the known `sigma` makes up for it.
    """
    has_before, has_after = before > 0, after > 0
    rise, fall = (np.log(top / np.where(side > 0, side, top)) for side in (before, after))
    step: Array = np.select(
        [has_before & has_after, has_before, has_after],
        [
            (rise - fall) / (2 * (rise + fall)).clip(1e-12),
            (sigma**2 * rise - 0.5).clip(max=np.where(np.isinf(after), _FURTHEST_OUTSIDE, 0.5)),
            (0.5 - sigma**2 * fall).clip(min=-np.where(np.isinf(before), _FURTHEST_OUTSIDE, 0.5)),
        ],
    )
    return step
