"""Heatmaps and part affinity fields, computed only in the cells near each joint or limb.

Cell i stands for the pixel at its centre, stride * i + (stride - 1) / 2.
"""

import math

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import kernel

_SIGMAS_DRAWN = 4.7  # beyond it a Gaussian is under 2e-5


@kernel
def _cells(low: float, high: float, stride: int, count: int) -> tuple[int, int]:
    """The range of cells whose centres may lie between two pixel coordinates."""
    first, last = low / stride - 0.5, high / stride + 1.0
    return int(min(max(first, 0.0), count)), int(min(max(last, 0.0), count))


@kernel
def heatmaps(poses: Array, rows: int, columns: int, stride: int, sigma: float) -> Array:
    """For each joint the maximum over people, then the background."""
    joints, centre, reach = poses.shape[1], (stride - 1) / 2, _SIGMAS_DRAWN * sigma
    maps = np.zeros((joints + 1, rows, columns), np.float32)
    maps[joints] = 1
    for pose in poses:
        for joint in range(joints):
            if pose[joint, 2] <= 0:
                continue
            x, y = pose[joint, 0], pose[joint, 1]
            top, bottom = _cells(y - reach, y + reach, stride, rows)
            left, right = _cells(x - reach, x + reach, stride, columns)
            for row in range(top, bottom):
                for column in range(left, right):
                    dx, dy = column * stride + centre - x, row * stride + centre - y
                    if dx * dx + dy * dy <= reach * reach:
                        heat = np.float32(math.exp(-0.5 * (dx * dx + dy * dy) / (sigma * sigma)))
                        maps[joint, row, column] = max(maps[joint, row, column], heat)
                        maps[joints, row, column] = min(maps[joints, row, column], 1 - heat)
    return maps


@kernel
def pafs(poses: Array, limbs: Array, rows: int, columns: int, stride: int, reach: float) -> Array:
    """For each limb, x and y of its direction in a band around it: the mean over people."""
    centre = (stride - 1) / 2
    fields = np.zeros((2 * len(limbs), rows, columns), np.float32)
    counts = np.zeros((rows, columns), np.int32)
    for limb in range(len(limbs)):
        counts[:] = 0
        for pose in poses:
            start, end = pose[limbs[limb, 0]], pose[limbs[limb, 1]]
            x0, y0, x1, y1 = start[0], start[1], end[0], end[1]
            length = math.hypot(x1 - x0, y1 - y0)
            if start[2] <= 0 or end[2] <= 0 or length == 0:
                continue
            ux, uy = (x1 - x0) / length, (y1 - y0) / length
            top, bottom = _cells(min(y0, y1) - reach, max(y0, y1) + reach, stride, rows)
            left, right = _cells(min(x0, x1) - reach, max(x0, x1) + reach, stride, columns)
            for row in range(top, bottom):
                for column in range(left, right):
                    dx, dy = column * stride + centre - x0, row * stride + centre - y0
                    if 0 <= ux * dx + uy * dy <= length and abs(uy * dx - ux * dy) <= reach:
                        counts[row, column] += 1
                        share = 1 / counts[row, column]
                        mean_x, mean_y = fields[2 * limb], fields[2 * limb + 1]
                        mean_x[row, column] += (ux - mean_x[row, column]) * share
                        mean_y[row, column] += (uy - mean_y[row, column]) * share
    return fields
