"""Antialiased resampling with Pillow's filters, for a crop alone and straight into planes.

A pixel depends only on its place in the resized picture, so a crop equals that part of the whole.
"""

from typing import NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import address_of, inner_kernel, kernel
from batchwell_service.data.imaging.lanes import Lanes, byte_at, inlined, joined
from batchwell_service.data.imaging.picture import Picture

_BITS = 14  # of a weight's fraction
_DOWN, _ACROSS = 32, 16  # values and pixels at a time


class Axis(NamedTuple):
    scale: float  # the picture's pixels in one of the resized picture's
    start: int
    length: int


def resample(picture: Picture, down: Axis, across: Axis, radius: int) -> Array:
    """(3, H, W) planes. `radius` names the filter: 1 is bilinear, 2 bicubic and 3 Lanczos."""
    tops, heights, y_weights = _taps(picture.shape[0], *down, radius)
    lefts, widths, x_weights = _taps(picture.shape[1], *across, radius)
    top, left = int(tops[0]), int(lefts[0])
    bottom, right = int(tops[-1] + heights[-1]), int(lefts[-1] + widths[-1])
    pixels = picture.part((top, left, bottom, right))[top:bottom, left:right]
    if pixels.strides[1:] != (3, 1):
        pixels = pixels.copy()
    planes = np.empty((3, down.length, across.length), np.uint8)
    source = pixels.ctypes.data, pixels.strides[0], 3 * (right - left)
    _resample(*source, tops, heights, y_weights, 3 * (lefts - left), x_weights, planes)
    return planes


@inner_kernel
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
def _taps(
    side: int, scale: float, start: int, count: int, radius: int
) -> tuple[Array, Array, Array]:
    """For each output pixel, its first source pixel, their count, and (pair, pixel, 2) weights.

    Pixels are padded to a multiple of _ACROSS with the last one's taps.
    """
    stretch, padded = max(scale, 1.0), -(-count // _ACROSS) * _ACROSS
    reach = radius * stretch
    most = min(int(np.ceil(2 * reach)), side)
    pairs = -(-most // 2)
    firsts, counts = np.empty(padded, np.int64), np.empty(padded, np.int64)
    weights, exact = np.zeros((pairs, padded, 2), np.int16), np.empty(most, np.float64)
    for out in range(padded):
        centre = (start + min(out, count - 1) + 0.5) * scale
        first = firsts[out] = min(max(int(centre - reach + 0.5), 0), side - 1)
        counts[out] = min(max(min(int(centre + reach + 0.5), side) - first, 1), most)
        total = 0.0
        for tap in range(most):
            if tap < counts[out]:
                total += _filter(abs(first + tap + 0.5 - centre) / stretch, radius)
            exact[tap] = total
        before, unit = 0, (1 << _BITS) / total
        for tap in range(most):  # running sums are rounded, so that the weights' sum is exact
            rounded = int(np.floor(exact[tap] * unit + 0.5))
            weights[tap // 2, out, tap % 2], before = rounded - before, rounded
    return firsts, counts, weights


def _levels(sums: Lanes) -> Lanes:
    return (sums >> _BITS).to_bytes()


def _dots(values: Lanes, weights: Lanes) -> Lanes:
    """The weighted sums of neighbours, for which processors have one instruction."""
    products = values.to(np.int16).to(np.int32) * weights.to(np.int32)
    return products[::2] + products[1::2]


@inlined
def _blend_down(
    source: Lanes, stride: Lanes, taps: Lanes, weights: Lanes, step: Lanes, line: Lanes
) -> None:
    def add(pair: Lanes, sums: list[Lanes]) -> list[Lanes]:
        both = (weights + pair * step).load(np.int32).spread(_DOWN).view(np.int16)
        first = source + pair * 2 * stride
        second = first + stride * ((taps - pair * 2 - 2 >> 63) + 1)  # no row follows an odd last
        rows = joined([each.load(np.uint8, _DOWN) for each in (first, second)])
        return [
            sums[0] + _dots(rows[[_DOWN * row + x for x in range(_DOWN) for row in (0, 1)]], both)
        ]

    (sums,) = (taps + 1 >> 1).times(add, [source.constant([1 << _BITS - 1] * _DOWN, np.int32)])
    line.store(_levels(sums))


@inlined
def _blend_across(
    line: Lanes,
    firsts: Lanes,
    pairs: Lanes,
    weights: Lanes,
    step: Lanes,
    target: Lanes,
    plane: Lanes,
) -> None:
    places = [(firsts + 8 * lane).load(np.int64) for lane in range(_ACROSS)]

    def add(pair: Lanes, sums: list[Lanes]) -> list[Lanes]:
        both, start = (weights + pair * step).load(np.int16, 2 * _ACROSS), line + pair * 6
        pixels = joined([(start + place).load(np.int64) for place in places]).view(np.uint8)
        picks = ([8 * x + 3 * tap + c for x in range(_ACROSS) for tap in (0, 1)] for c in range(3))
        return [each + _dots(pixels[at], both) for each, at in zip(sums, picks, strict=True)]

    b, g, r = pairs.times(add, [line.constant([1 << _BITS - 1] * _ACROSS, np.int32)] * 3)
    levels = _levels(joined([b, g, r, r]))
    for channel in range(3):
        (target + plane * channel).store(levels[_ACROSS * channel : _ACROSS * (channel + 1)])


@inner_kernel
def _runs_down(
    source: int, stride: int, taps: int, weights: int, step: int, line: int, length: int
) -> None:
    for start in range(0, length, _DOWN):
        at = min(start, length - _DOWN)
        _blend_down(source + at, stride, taps, weights, step, line + at)


@inner_kernel
def _runs_across(
    line: int, firsts: int, pairs: int, weights: int, step: int, target: int, plane: int, count: int
) -> None:
    for x in range(0, count, _ACROSS):
        _blend_across(line, firsts + 8 * x, pairs, weights + 4 * x, step, target + x, plane)


@kernel
def _resample(
    pixels: int,
    stride: int,
    length: int,
    tops: Array,
    heights: Array,
    y_weights: Array,
    offsets: Array,
    x_weights: Array,
    planes: Array,
) -> None:
    """`pixels` is the address of the first taps' pixel, and `length` the bytes wanted of a row.

    The usual counts of taps have calls of their own, which compile to code without inner loops.
    """
    height, width, pairs = planes.shape[1], planes.shape[2], len(x_weights)
    row = np.empty(length + 6 * pairs + _DOWN, np.uint8)
    last, whole = np.empty((3, _ACROSS), np.uint8), width - width % _ACROSS
    firsts, across = address_of(offsets), address_of(x_weights)
    x_step, y_step, plane = x_weights.strides[0], y_weights.strides[0], planes.strides[0]
    for y in range(height):
        line = address_of(row)
        source, down = pixels + (tops[y] - tops[0]) * stride, address_of(y_weights) + 4 * y
        if length < _DOWN:
            for at in range(length):
                total = 1 << _BITS - 1
                for tap in range(heights[y]):
                    total += byte_at(source + tap * stride + at) * y_weights[tap // 2, y, tap % 2]
                row[at] = min(max(total >> _BITS, 0), 255)
        elif heights[y] == 2:
            _runs_down(source, stride, 2, down, y_step, line, length)
        elif heights[y] == 3:
            _runs_down(source, stride, 3, down, y_step, line, length)
        elif heights[y] == 4:
            _runs_down(source, stride, 4, down, y_step, line, length)
        else:
            _runs_down(source, stride, heights[y], down, y_step, line, length)
        target = address_of(planes) + y * width
        if pairs == 1:
            _runs_across(line, firsts, 1, across, x_step, target, plane, whole)
        elif pairs == 2:
            _runs_across(line, firsts, 2, across, x_step, target, plane, whole)
        else:
            _runs_across(line, firsts, pairs, across, x_step, target, plane, whole)
        if whole < width:
            rest = firsts + 8 * whole, across + 4 * whole
            _blend_across(line, rest[0], pairs, rest[1], x_step, address_of(last), _ACROSS)
            for channel in range(3):
                for at in range(width - whole):
                    planes[channel, y, whole + at] = last[channel, at]
