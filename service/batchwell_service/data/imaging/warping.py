"""A bilinear affine warp, straight into planes."""

import math

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import inner_kernel, kernel
from batchwell_service.data.imaging.lanes import Lanes, byte_at, inlined, joined

_RUN = 8  # pixels at a time
_HALVES_SWAPPED = (0, 1, 4, 5, 2, 3, 6, 7)  # loaded in this order, they need fewer shuffles
_ROWS_AHEAD = 6
_MARGIN = 0.01  # for rounding, in pixels
_MAX_SIDE = 1 << 16  # beyond it, float32 cannot tell a pixel's 256 parts apart


@inlined
def _locate(
    x: Lanes, y: Lanes, dx: Lanes, dy: Lanes, stride: Lanes, limit: Lanes, run: Lanes
) -> None:
    """Notes for _RUN points their offsets in the picture, then their fractions across and down.

    Coordinates come in 1/256 of a pixel.
    """
    steps = x.constant([float(step) for step in range(_RUN)])
    xs, ys = (steps * dx + x).to(np.int32), (steps * dy + y).to(np.int32)
    offsets = ((ys >> 8) * stride.to(np.int32) + (xs >> 8) * 3).view(np.uint32)
    # No rounding, even of absurd coordinates, leads out of the picture's memory.
    run.store(offsets.at_most(limit.to(np.uint32)))
    for number, fractions in enumerate((xs & 255, ys & 255), 1):
        (run + 4 * _RUN * number).store(fractions + (fractions << 16))


@inlined
def _blend(
    pixels: Lanes, stride: Lanes, run: Lanes, ahead: Lanes, target: Lanes, plane: Lanes
) -> None:
    """For points whose four neighbours, and the two bytes after those, lie in the picture."""
    offsets = [(run + 4 * lane).load(np.uint32).to(np.int64) for lane in _HALVES_SWAPPED]
    (pixels + offsets[0] + ahead).prefetch()  # the processor does not foresee a slanted path
    across, down = ((run + 4 * _RUN * number).load(np.uint16, 2 * _RUN) for number in (1, 2))

    def along(start: Lanes) -> list[Lanes]:
        """Blue beside red, and green beside junk, each times 256."""
        words = joined([(start + offset).load(np.int64) for offset in offsets]).view(np.uint32)
        low, high = (words[[2 * at + half for at in _HALVES_SWAPPED]] for half in (0, 1))
        left, right = low.view(np.uint16), ((low >> 24) + (high << 8)).view(np.uint16)
        pairs = (left & 255, right & 255), (left >> 8, right >> 8)
        return [(first << 8) + (second - first) * across for first, second in pairs]

    def share(values: Lanes) -> Lanes:
        return (values.to(np.uint32) * (down << 8).to(np.uint32) >> 16).to(np.uint16)

    blue_red, green = (
        upper - share(upper) + share(lower) + 128
        for upper, lower in zip(along(pixels), along(pixels + stride), strict=True)
    )
    levels = ((blue_red >> 8) + (green & 0xFF00)).view(np.uint8)
    planes = levels[[4 * lane + channel for channel in range(4) for lane in range(_RUN)]]
    for channel in range(3):
        (target + plane * channel).store(planes.view(np.int64)[channel])


@inner_kernel
def _within(start: float, step: float, low: float, high: float, count: int) -> tuple[int, int]:
    """The range of the n from 0 to `count` for which start + n * step lies from `low` to `high`."""
    if high < low:
        return 0, 0
    if step == 0:
        return (0, count) if low <= start <= high else (0, 0)
    one, other = (low - start) / step, (high - start) / step
    first, last = min(max(min(one, other), 0.0), count), min(max(max(one, other), -1.0), count - 1)
    return math.ceil(first), math.floor(last) + 1


@kernel
def warp_into(
    pixels: int,
    stride: int,
    shape: tuple[int, int],
    inverse: tuple[float, ...],
    padding: tuple[int, int, int],
    planes: Array,
) -> None:
    """`pixels` is the picture's address, and `inverse` maps the planes' places into it."""
    (height, width), (dx, b, c, dy, e, f), count = shape, inverse, planes.shape[2]
    last_offset = (height - 2) * stride + 3 * (width - 3)
    ahead = int(_ROWS_AHEAD * e + 1) * stride + 3 * int(_ROWS_AHEAD * b)
    runs = np.empty((count // _RUN + 1, 3, _RUN), np.uint32)
    for row in range(planes.shape[1]):
        x0, y0 = b * row + c, e * row + f
        by_x, by_y = _within(x0, dx, -1, width, count), _within(y0, dy, -1, height, count)
        first = max(by_x[0], by_y[0])
        end = max(min(by_x[1], by_y[1]), first)
        by_x = _within(x0, dx, _MARGIN, width - 2 - _MARGIN, count)
        by_y = _within(y0, dy, _MARGIN, height - 1 - _MARGIN, count)
        inner_first, inner_end = max(by_x[0], by_y[0]), min(by_x[1], by_y[1])
        if inner_end - inner_first < _RUN or max(height, width) > _MAX_SIDE:
            inner_first = inner_end = end
        for channel in range(3):
            line, level = planes[channel, row], padding[channel]
            for at in range(np.uint64(first)):
                line[at] = level
            for at in range(np.uint64(end), np.uint64(count)):
                line[at] = level
        # Two loops, since the processor overlaps the turns of a short one far better.
        count_of_runs = -(-(inner_end - inner_first) // _RUN)
        for number in range(count_of_runs):
            at = min(inner_first + number * _RUN, inner_end - _RUN)
            x, y = np.float32(256 * (x0 + at * dx) + 0.5), np.float32(256 * (y0 + at * dy) + 0.5)
            run = runs.ctypes.data + number * runs.strides[0]
            _locate(x, y, np.float32(256 * dx), np.float32(256 * dy), stride, last_offset, run)
        for number in range(count_of_runs):
            at = row * count + min(inner_first + number * _RUN, inner_end - _RUN)
            run = runs.ctypes.data + number * runs.strides[0]
            _blend(pixels, stride, run, ahead, planes.ctypes.data + at, planes.strides[0])
        at = inner_end if first == inner_first else first
        while at < end:
            across, down = x0 + at * dx, y0 + at * dy
            left, top = math.floor(across), math.floor(down)
            across, down = across - left, down - top
            blue = green = red = 0.5
            for corner in range(4):
                right, below = corner & 1, corner >> 1
                weight = (across if right else 1 - across) * (down if below else 1 - down)
                colour = padding
                if 0 <= left + right < width and 0 <= top + below < height:
                    pixel = pixels + (top + below) * stride + 3 * (left + right)
                    colour = byte_at(pixel), byte_at(pixel + 1), byte_at(pixel + 2)
                blue, green = blue + weight * colour[0], green + weight * colour[1]
                red += weight * colour[2]
            planes[0, row, at], planes[1, row, at], planes[2, row, at] = (
                int(blue),
                int(green),
                int(red),
            )
            at = inner_end if at + 1 == inner_first else at + 1
