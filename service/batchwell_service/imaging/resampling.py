"""Antialiased resampling with Pillow's filters, for a crop alone and straight into planes.

Both passes blend whole rows, which vectorises; the picture is transposed in between.
"""

import cv2
import numpy as np

from batchwell._wire.batch import Array
from batchwell_service.compiled import kernel

f32 = np.float32
_TAPS_AT_A_TIME = 4

Span = tuple[float, float]  # a start and a length, in pixels


def resample(pixels: Array, rows: Span, columns: Span, size: tuple[int, int], radius: int) -> Array:
    """A part of (H, W, 3) pixels as (3, *size) planes. The filter reaches beyond the part.

    `radius` names the filter: 1 is bilinear, 2 bicubic and 3 Lanczos.
    """
    (height, width), lines = size, np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    ys, y_weights = _taps(pixels.shape[0], *rows, height, radius)
    xs, x_weights = _taps(pixels.shape[1], *columns, width, radius)
    first, end = int(xs.min()), int(xs.max()) + 1
    squat = np.empty((height, 3 * (end - first)), np.uint8)
    _blend(lines if lines.flags.writeable else lines.copy(), 3 * first, ys, y_weights, squat)
    sideways, turned = cv2.transpose(squat), np.empty((width, height), np.uint8)
    planes = np.empty((3, height, width), np.uint8)
    for channel, plane in enumerate(planes):
        _blend(sideways, 0, 3 * (xs - first) + channel, x_weights, turned)
        cv2.transpose(turned, plane)
    return planes


@kernel
def _filter(distance: float, radius: int) -> float:
    if distance >= radius:
        return 0.0
    if radius == 1:
        return 1 - distance
    if radius == 3:
        return float(np.sinc(distance) * np.sinc(distance / 3))
    if distance < 1:  # Catmull-Rom
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((-0.5 * distance + 2.5) * distance - 4) * distance + 2


@kernel
def _taps(side: int, start: float, length: float, count: int, radius: int) -> tuple[Array, Array]:
    """For each output pixel, the source pixels and their weights, padded with weights of 0."""
    step = length / count
    stretch = max(step, 1.0)
    reach = radius * stretch
    most = int(np.ceil(2 * reach / _TAPS_AT_A_TIME)) * _TAPS_AT_A_TIME
    places, weights = np.empty((count, most), np.int64), np.zeros((count, most), np.float32)
    for out in range(count):
        centre = start + (out + 0.5) * step
        first, total = max(int(np.floor(centre - reach + 0.5)), 0), 0.0
        for tap in range(most):
            places[out, tap] = min(first + tap, side - 1)
            if first + tap < side:
                weights[out, tap] = _filter(abs(first + tap + 0.5 - centre) / stretch, radius)
                total += weights[out, tap]
        for tap in range(most):
            weights[out, tap] /= total
    return places, weights


@kernel
def _blend(lines: Array, skipped: int, places: Array, weights: Array, result: Array) -> None:
    """Each line of `result` is a weighted sum of `lines`, less their first `skipped` values."""
    length, taps = result.shape[1], places.shape[1]
    sums = np.zeros(length, np.float32)
    for out in range(len(result)):
        line = result[out]
        for tap in range(0, taps, _TAPS_AT_A_TIME):
            a, b = lines[places[out, tap]][skipped:], lines[places[out, tap + 1]][skipped:]
            c, d = lines[places[out, tap + 2]][skipped:], lines[places[out, tap + 3]][skipped:]
            p, q = weights[out, tap], weights[out, tap + 1]
            r, s = weights[out, tap + 2], weights[out, tap + 3]
            if taps == _TAPS_AT_A_TIME:  # the usual case, which needs no second loop
                for x in range(length):
                    line[x] = _level(p * f32(a[x]) + q * f32(b[x]) + r * f32(c[x]) + s * f32(d[x]))
            else:
                for x in range(length):
                    sums[x] += p * f32(a[x]) + q * f32(b[x]) + r * f32(c[x]) + s * f32(d[x])
        if taps > _TAPS_AT_A_TIME:
            for x in range(length):
                line[x], sums[x] = _level(sums[x]), 0


@kernel
def _level(value: np.float32) -> np.uint8:
    return np.uint8(np.int32(min(max(value + f32(0.5), f32(0)), f32(255))))
