"""Antialiased resampling with Pillow's filters, for a crop alone and straight into planes.

A pixel depends only on its place in the resized picture, so a crop equals that part of the whole.
Rows are far quicker to blend than columns, so each band is transposed between its two passes.
"""

from typing import NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import address_of, inner_kernel, kernel
from batchwell_service.data.imaging.lanes import Lanes, inlined, joined
from batchwell_service.data.imaging.picture import Picture

_BITS = 14  # of a weight's fraction
_BAND = 32  # rows of the result at a time
_RUN = 3 * _BAND  # values that are blended at a time
_TILE = 16  # columns that are transposed at a time


class Axis(NamedTuple):
    scale: float  # the picture's pixels in one of the resized picture's
    start: int
    length: int


def resample(picture: Picture, down: Axis, across: Axis, radius: int) -> Array:
    """(3, H, W) planes. `radius` names the filter: 1 is bilinear, 2 bicubic and 3 Lanczos."""
    axes = (picture.shape[0], *down, radius), (picture.shape[1], *across, radius)
    top, left, bottom, right = box = _box(*axes)
    pixels = picture.part(box)[top:bottom, left:right]
    if pixels.strides[1:] != (3, 1) or right - left < _BAND:
        narrow, pixels = pixels, np.empty((bottom - top, max(right - left, _BAND), 3), np.uint8)
        pixels[:, : right - left] = narrow
    height, width = max(down.length, _BAND), max(across.length, _BAND)
    planes = np.empty((3, height, width), np.uint8)
    scratch = np.empty((2, _RUN * max(pixels.shape[1], width)), np.uint8)
    _resample(pixels.ctypes.data, pixels.strides[0], pixels.shape[1], *axes, scratch, planes)
    if (height, width) == (down.length, across.length):
        return planes
    return planes[:, : down.length, : across.length].copy()


# The picture's side, an Axis, and the filter's radius.
_Line = tuple[int, float, int, int, int]


@inner_kernel
def _span(line: _Line, out: int) -> tuple[float, int, int]:
    """An output pixel's centre, its first source pixel, and their count. The last one repeats."""
    side, scale, start, length, radius = line
    centre, reach = (start + min(out, length - 1) + 0.5) * scale, radius * max(scale, 1.0)
    first = min(max(int(centre - reach + 0.5), 0), side - 1)
    count = max(min(int(centre + reach + 0.5), side) - first, 1)
    return centre, first, min(count, int(np.ceil(2 * reach)))


@kernel
def _box(down: _Line, across: _Line) -> tuple[int, int, int, int]:
    (_, bottom, rows), (_, right, columns) = _span(down, down[3]), _span(across, across[3])
    return _span(down, 0)[1], _span(across, 0)[1], bottom + rows, right + columns


@inner_kernel
def _filter(distance: float, radius: int) -> float:
    if radius == 1:
        return 1 - distance
    if radius == 3:
        return float(np.sinc(distance) * np.sinc(distance / 3))
    near = (1.5 * distance - 2.5) * distance * distance + 1  # Catmull-Rom
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return near if distance < 1 else far


@inner_kernel
def _add_up(line: _Line, radius: int, centres: Array, spans: Array, sums: Array) -> None:
    """Each tap's weight, with those before it. The inner loops compile to vectors."""
    stretch, firsts, counts = max(line[1], 1.0), spans[0], spans[1]
    for tap in range(len(sums) - 1):
        before, after = sums[tap], sums[tap + 1]
        for out in range(len(centres)):
            distance = abs(firsts[out] + tap + 0.5 - centres[out]) / stretch
            weight = _filter(distance, radius)
            after[out] = before[out] + (weight if (tap < counts[out]) & (distance < radius) else 0)


@kernel
def _taps(line: _Line, length: int) -> tuple[Array, Array]:
    """Each output pixel's first source pixel and their count, and its weights in pairs."""
    centres, spans = np.empty(length), np.empty((2, length), np.int64)
    for out in range(length):
        centres[out], spans[0, out], spans[1, out] = _span(line, out)
    pairs = spans[1].max() + 1 >> 1
    sums, weights = np.zeros((2 * pairs + 1, length)), np.empty((pairs, length), np.int32)
    if line[4] == 1:
        _add_up(line, 1, centres, spans, sums)
    elif line[4] == 2:
        _add_up(line, 2, centres, spans, sums)
    else:
        _add_up(line, 3, centres, spans, sums)
    units = (1 << _BITS) / sums[-1]
    for pair in range(pairs):  # running sums are rounded, so that the weights' sum is exact
        both, before, between, after = (
            weights[pair],
            sums[2 * pair],
            sums[2 * pair + 1],
            sums[2 * pair + 2],
        )
        for out in range(length):
            low = np.int32(np.floor(before[out] * units[out] + 0.5))
            middle = np.int32(np.floor(between[out] * units[out] + 0.5))
            high = np.int32(np.floor(after[out] * units[out] + 0.5))
            both[out] = middle - low & 0xFFFF | high - middle << 16
    return spans, weights


def _zipped(first: Lanes, second: Lanes, half: int) -> Lanes:
    """Interleaves one half of every 16 bytes, for which processors have one instruction."""
    count, size = len(first), 16 // first.dtype.itemsize
    places = (at for at in range(count) if at % size * 2 // size == half)
    return joined([first, second])[[count * each + at for at in places for each in (0, 1)]]


def _dots(values: Lanes, weights: Lanes) -> Lanes:
    """The weighted sums of neighbours, which are one instruction too."""
    products = values.to(np.int32) * weights.to(np.int32)
    return products[::2] + products[1::2]


@inlined
def _blend(
    source: Lanes, stride: Lanes, taps: Lanes, weights: Lanes, step: Lanes, to: Lanes
) -> None:
    """_RUN values of the weighted sum of rows."""
    starts, last = range(0, _RUN, 32), source + (taps - 1) * stride

    def add(pair: Lanes, sums: list[Lanes]) -> list[Lanes]:
        both = (weights + pair * step).load(np.int32).spread(16).view(np.int16)
        first = source + pair * 2 * stride
        second = (taps - pair * 2 - 1).choose(first + stride, last)  # no row follows an odd last
        dots = []
        for start in starts:
            a, b = ((row + start).load(np.uint8, 32).to(np.int16) for row in (first, second))
            dots += [_dots(_zipped(a, b, half), both) for half in (0, 1)]
        return [each + dot for each, dot in zip(sums, dots, strict=True)]

    half = source.constant([1 << _BITS - 1] * 16, np.int32)
    sums = (taps + 1 >> 1).times(add, [half] * 2 * len(starts))
    order = [x // 4 % 2 * 16 + x // 8 * 4 + x % 4 for x in range(32)]
    for number, start in enumerate(starts):
        (to + start).store((joined(sums[2 * number : 2 * number + 2]) >> _BITS)[order].to_bytes())


@inlined
def _transpose(source: Lanes, stride: Lanes, target: Lanes, target_stride: Lanes) -> None:
    """_BAND rows of _TILE bytes."""
    rows = [(source + stride * y).load(np.uint8, _TILE) for y in range(_BAND)]
    rows = [joined(rows[y::_TILE]) for y in range(_TILE)]
    for _ in range(4):
        rows = [_zipped(rows[y], rows[y + 8], half) for y in range(8) for half in (0, 1)]
    for x, column in enumerate(rows):
        (target + target_stride * x).store(column)


@kernel
def _resample(
    pixels: int,
    stride: int,
    columns: int,
    down: _Line,
    across: _Line,
    scratch: Array,
    planes: Array,
) -> None:
    """`pixels` is the address of the first taps' pixel. No width or result is under _BAND."""
    _, height, width = planes.shape
    (ys, y_weights), (xs, x_weights) = _taps(down, height), _taps(across, width)
    blended, turned, length = address_of(scratch[0]), address_of(scratch[1]), 3 * columns
    for band in range(0, height, _BAND):
        top = min(band, height - _BAND)
        for y in range(top, top + _BAND):
            source, line = pixels + (ys[0, y] - ys[0, 0]) * stride, blended + (y - top) * length
            taps, weights = ys[1, y], address_of(y_weights) + 4 * y
            for start in range(0, length, _RUN):
                at = min(start, length - _RUN)
                _blend(source + at, stride, taps, weights, 4 * height, line + at)
        for start in range(0, length, _TILE):
            at = min(start, length - _TILE)
            _transpose(blended + at, length, turned + at * _BAND, _BAND)
        for x in range(width):
            source, weights = turned + (xs[0, x] - xs[0, 0]) * _RUN, address_of(x_weights) + 4 * x
            _blend(source, _RUN, xs[1, x], weights, 4 * width, blended + x * _RUN)
        for at in range(0, _RUN, _TILE):
            line = address_of(planes) + (at // _BAND * height + top + at % _BAND) * width
            for start in range(0, width, _BAND):
                x = min(start, width - _BAND)
                _transpose(blended + x * _RUN + at, _RUN, line + x, width)
