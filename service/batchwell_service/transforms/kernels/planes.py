"""What OpenCV would need several passes for."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import address_of, inner_kernel, kernel
from batchwell_service.data.imaging.lanes import Lanes, inlined

f32 = np.float32  # constants must be float32 too, or half as many pixels fit a vector
i16 = np.int16  # likewise each result, which numba would widen
_RUN = 32  # pixels that are blurred at a time


@kernel
def blend_with_grey(red: Array, green: Array, blue: Array, share: float) -> None:
    """In place, on flat planes: 0 gives grey, and 1 the picture."""
    factor = f32(share)
    for at in range(len(red)):
        r, g, b = f32(red[at]), f32(green[at]), f32(blue[at])
        grey = np.floor(f32(0.299) * r + f32(0.587) * g + f32(0.114) * b + f32(0.01))
        red[at] = level(grey + factor * (r - grey))
        green[at] = level(grey + factor * (g - grey))
        blue[at] = level(grey + factor * (b - grey))


@kernel
def scale_levels(red: Array, green: Array, blue: Array, share: float, is_contrast: bool) -> None:
    """In place, on flat planes: towards black, or for contrast towards their mean grey."""
    centre, factor = f32(0), f32(share)
    if is_contrast:
        centre = f32((0.299 * _sum(red) + 0.587 * _sum(green) + 0.114 * _sum(blue)) / len(red))
    for plane in (red, green, blue):
        for at in range(len(plane)):
            plane[at] = level(centre + factor * (f32(plane[at]) - centre))


@kernel
def turn_hue(red: Array, green: Array, blue: Array, turns: float) -> None:
    """In place, on flat planes. Times the chroma, which stays, a hue needs no division."""
    fraction = np.uint16(int(turns % 1 * 65536) & 0xFFFF)
    for at in range(len(red)):
        r, g, b = i16(red[at]), i16(green[at]), i16(blue[at])
        value = max(r, g, b)
        chroma = i16(value - min(r, g, b))
        turn = i16(6 * chroma)
        of_others = i16(b - r + 2 * chroma) if value == g else i16(r - g + 4 * chroma)
        hue = i16(g - b) if value == r else of_others
        hue = i16(hue + (i16(np.uint32(np.uint16(2 * turn)) * np.uint32(fraction) >> 16) + 1 >> 1))
        hue = _wrapped(i16(hue + chroma), turn)
        blue[at] = _of_hue(hue, value, chroma)
        hue = _wrapped(i16(hue + 2 * chroma), turn)
        green[at] = _of_hue(hue, value, chroma)
        red[at] = _of_hue(_wrapped(i16(hue + 2 * chroma), turn), value, chroma)


@inner_kernel
def _wrapped(hue: np.int16, turn: np.int16) -> np.int16:
    return hue if hue < turn else i16(hue - turn)


@inner_kernel
def _of_hue(hue: np.int16, value: np.int16, chroma: np.int16) -> np.int16:
    return i16(value - max(min(hue, i16(4 * chroma - hue), chroma), i16(0)))


@inner_kernel
def _sum(plane: Array) -> int:
    total = 0
    for start in range(0, len(plane), 1 << 16):  # narrow sums fill a vector better
        run, part = plane[start : start + (1 << 16)], np.uint32(0)
        for at in range(len(run)):
            part = np.uint32(part + run[at])
        total += int(part)
    return total


@inner_kernel
def level(value: np.float32) -> np.int32:
    return np.int32(min(max(value, f32(0)), f32(255)))


@inner_kernel
def _reflected(at: int, count: int) -> int:
    if 0 <= at < count:
        return at
    at = abs(at) % max(2 * count - 2, 1)
    return at if at < count else 2 * count - 2 - at


@inlined
def _blur_down(rows: Lanes, x: Lanes, reach: Lanes, weights: Lanes, line: Lanes) -> None:
    """`rows` points at the middle row's address, among the others'."""

    def row(tap: Lanes) -> Lanes:
        return ((rows + tap * 8).load(np.int64) + x).load(np.uint8, _RUN).to(np.int32)

    def add(number: Lanes, sums: list[Lanes]) -> list[Lanes]:
        both = row(number + 1) + row(number * -1 - 1)
        return [sums[0] + both.to(f32) * (weights + number * 4 + 4).load(f32)]

    (line + x * 4).store(reach.times(add, [row(x * 0).to(f32) * weights.load(f32)])[0])


@inlined
def _blur_across(middle: Lanes, reach: Lanes, weights: Lanes, target: Lanes) -> None:
    def add(number: Lanes, sums: list[Lanes]) -> list[Lanes]:
        offset = number * 4 + 4
        both = (middle - offset).load(f32, _RUN) + (middle + offset).load(f32, _RUN)
        return [sums[0] + both * (weights + offset).load(f32)]

    (sums,) = reach.times(add, [middle.load(f32, _RUN) * weights.load(f32) + 0.5])
    target.store(sums.to(np.int32).to(np.uint8))


def blurred(planes: Array, sigma: float, reach: int) -> Array:
    """Gaussian, with the picture reflected at its edges. Each plane must be contiguous."""
    _, height, width = planes.shape
    if width < _RUN:
        planes = np.pad(planes, ((0, 0), (0, 0), (0, _RUN - width)))
    into, line = np.empty(planes.shape, np.uint8), np.empty(planes.shape[2] + 2 * reach, f32)
    rows = np.empty(height + 2 * reach, np.int64)
    _blur(planes[0], planes[1], planes[2], width, sigma, reach, rows, line, into)
    return into if width >= _RUN else into[..., :width].copy()


@kernel
def _blur(
    red: Array,
    green: Array,
    blue: Array,
    width: int,
    sigma: float,
    reach: int,
    rows: Array,
    line: Array,
    into: Array,
) -> None:
    height, stride = red.shape
    weights = np.empty(reach + 1, np.float32)
    for tap in range(reach + 1):
        weights[tap] = np.exp(-0.5 * (tap / sigma) ** 2)
    weights /= 2 * weights.sum() - 1
    middle = address_of(line) + 4 * reach
    for channel, plane in enumerate((red, green, blue)):
        for y in range(len(rows)):
            rows[y] = address_of(plane) + _reflected(y - reach, height) * stride
        for y in range(height):
            own, target = address_of(rows) + 8 * (y + reach), address_of(into[channel, y])
            for start in range(0, stride, _RUN):
                _blur_down(own, min(start, stride - _RUN), reach, address_of(weights), middle)
            for tap in range(1, reach + 1):
                line[reach - tap] = line[reach + _reflected(tap, width)]
                line[reach + width - 1 + tap] = line[reach + _reflected(width - 1 - tap, width)]
            for start in range(0, stride, _RUN):
                x = min(start, stride - _RUN)
                _blur_across(middle + 4 * x, reach, address_of(weights), target + x)


@kernel
def fill_outside(planes: Array, inverse: Array, fill: Array, fades: int) -> None:
    """Paints over what a warp took from beyond the edge, where it repeated the last pixels.

    The edge is hard as in Pillow, or `fades` over one pixel as for torchvision's tensors. There
    the picture fades twice if a fill is given.
    """
    _, height, width = planes.shape
    for row in range(height):
        x0, y0 = inverse[0, 1] * row + inverse[0, 2], inverse[1, 1] * row + inverse[1, 2]
        for step, first in ((1, 0), (-1, width - 1)):  # what lies inside is one run in the middle
            for count in range(width):
                column = first + step * count
                x, y = x0 + inverse[0, 0] * column, y0 + inverse[1, 0] * column
                across, down = min(x + 1, width - x, 1.0), min(y + 1, height - y, 1.0)
                share = (
                    max(across, 0.0) * max(down, 0.0) if fades else 1.0 * (min(across, down) >= 0.5)
                )
                if share >= 1:
                    break
                for channel in range(3):
                    kept = planes[channel, row, column] * share ** max(fades, 1)
                    planes[channel, row, column] = kept + (1 - share) * fill[channel] + 0.5
            else:
                break
