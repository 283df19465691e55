"""Gaussian targets, computed only near each joint. Points are in cells, weights are set to 0.

Where a window begins and when a joint counts as outside are mmpose's rules, rounding included:
int() cuts towards zero there too.
"""

import math

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import kernel

_SIGMAS_IN_WINDOW = 3
_SIGMAS_DRAWN = 5.3  # beyond it a Gaussian is under 1e-6


@kernel
def _bell(into: Array, centre: float, low: float, high: float, sigma: float) -> tuple[int, int]:
    """Draws the cells from `low` up to `high` that exist, and returns their range."""
    first, end = int(min(max(low, 0), len(into))), int(min(max(high, 0), len(into)))
    for cell in range(first, end):
        into[cell] = math.exp(-((cell - centre) ** 2) / (2 * sigma * sigma))
    return first, end


@kernel
def _whole_bell(into: Array, centre: float, sigma: float) -> tuple[int, int]:
    reach = _SIGMAS_DRAWN * sigma
    return _bell(into, centre, centre - reach, centre + reach + 1, sigma)


@kernel
def _is_outside(centre: float, sigma: float, cells: int) -> bool:
    radius = _SIGMAS_IN_WINDOW * sigma
    return centre - radius >= cells or centre + radius + 1 < 0


@kernel
def _windowed_bell(into: Array, point: float, sigma: float, is_exact: bool) -> tuple[int, int]:
    """A window around the nearest cell. The range is (-1, -1) if it misses the map."""
    radius, nearest = _SIGMAS_IN_WINDOW * sigma, np.trunc(np.float32(point) + np.float32(0.5))
    low, high = np.trunc(nearest - radius), np.trunc(nearest + radius + 1)
    if low >= len(into) or high < 0:
        return -1, -1
    centre = low + (2 * radius + 1) // 2 + (point - nearest if is_exact else 0.0)
    return _bell(into, centre, low, high, sigma)


@kernel
def heatmaps(
    points: Array, weights: Array, maps: Array, sigma: float, is_exact: bool, is_windowed: bool
) -> None:
    rows, columns = maps.shape[1:]
    across, down = np.zeros(columns), np.zeros(rows)
    for joint in range(len(points)):
        x, y = points[joint, 0], points[joint, 1]
        if is_windowed:
            left, right = _windowed_bell(across, x, sigma, is_exact)
            top, bottom = _windowed_bell(down, y, sigma, is_exact)
            is_outside = left < 0 or top < 0
        else:
            left, right = _whole_bell(across, x, sigma)
            top, bottom = _whole_bell(down, y, sigma)
            is_outside = _is_outside(x, sigma, columns) or _is_outside(y, sigma, rows)
        if is_outside or weights[joint] == 0:
            weights[joint] = 0
            continue
        for row in range(top, bottom):
            for column in range(left, right):
                maps[joint, row, column] = down[row] * across[column]


@kernel
def simcc(
    bins: Array, weights: Array, across: Array, down: Array, sigma_x: float, sigma_y: float
) -> None:
    for joint in range(len(bins)):
        x, y = bins[joint, 0], bins[joint, 1]
        if _is_outside(x, sigma_x, across.shape[1]) or _is_outside(y, sigma_y, down.shape[1]):
            weights[joint] = 0
        if weights[joint] > 0:
            _whole_bell(across[joint], x, sigma_x)
            _whole_bell(down[joint], y, sigma_y)
