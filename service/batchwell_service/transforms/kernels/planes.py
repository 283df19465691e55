"""What OpenCV would need several passes for."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import inner_kernel, kernel

f32 = np.float32  # constants must be float32 too, or half as many pixels fit a vector


@kernel
def blend_with_grey(red: Array, green: Array, blue: Array, factor: np.float32) -> None:
    """In place, on flat planes: 0 gives grey, and 1 the picture."""
    for at in range(len(red)):
        r, g, b = f32(red[at]), f32(green[at]), f32(blue[at])
        grey = np.floor(f32(0.299) * r + f32(0.587) * g + f32(0.114) * b + f32(0.01))
        red[at] = _level(grey + factor * (r - grey))
        green[at] = _level(grey + factor * (g - grey))
        blue[at] = _level(grey + factor * (b - grey))


@kernel
def scale_levels(
    red: Array, green: Array, blue: Array, factor: np.float32, is_contrast: bool
) -> None:
    """In place, on flat planes: towards black, or for contrast towards their mean grey."""
    centre = f32(0)
    if is_contrast:
        centre = f32((0.299 * _sum(red) + 0.587 * _sum(green) + 0.114 * _sum(blue)) / len(red))
    for plane in (red, green, blue):
        for at in range(len(plane)):
            plane[at] = _level(centre + factor * (f32(plane[at]) - centre))


@inner_kernel
def _sum(plane: Array) -> int:
    total = 0
    for at in range(len(plane)):
        total += plane[at]
    return total


@inner_kernel
def _level(value: np.float32) -> np.int32:
    return np.int32(min(max(value, f32(0)), f32(255)))


@inner_kernel
def _reflected(at: int, count: int) -> int:
    at = abs(at) % max(2 * count - 2, 1)
    return at if at < count else 2 * count - 2 - at


@kernel
def blur(plane: Array, sigma: float, reach: int, into: Array) -> None:
    """Gaussian, with the picture reflected at its edges. OpenCV's takes three times as long."""
    height, width = plane.shape
    weights = np.empty(reach + 1, np.float32)
    for tap in range(reach + 1):
        weights[tap] = np.exp(-0.5 * (tap / sigma) ** 2)
    total = 2 * weights.sum() - 1
    weights /= total
    line, sums = np.empty(width + 2 * reach, np.float32), np.empty(width, np.float32)
    middle = line[reach : reach + width]
    for row in range(height):
        own, weight = plane[row], weights[0]
        for x in range(width):
            middle[x] = weight * f32(own[x])
        for tap in range(1, reach + 1):
            above = plane[row - tap if row >= tap else _reflected(row - tap, height)]
            below = plane[row + tap if row + tap < height else _reflected(row + tap, height)]
            weight = weights[tap]
            for x in range(width):
                middle[x] += weight * f32(np.int32(above[x]) + np.int32(below[x]))
        for tap in range(1, reach + 1):
            line[reach - tap] = middle[tap if tap < width else _reflected(tap, width)]
            line[reach + width - 1 + tap] = middle[
                width - 1 - tap if tap < width else _reflected(width - 1 + tap, width)
            ]
        weight = weights[0]
        for x in range(width):
            sums[x] = weight * middle[x] + f32(0.5)
        for tap in range(1, reach + 1):
            left, right, weight = line[reach - tap :], line[reach + tap :], weights[tap]
            for x in range(width):
                sums[x] += weight * (left[x] + right[x])
        target = into[row]
        for x in range(width):
            target[x] = np.int32(sums[x])


@kernel
def slide_rows(plane: Array, first: float, slope: float, fill: int, into: Array) -> None:
    """Row y is read `first + slope * y` further right, through the cubic of Pillow's warps."""
    height, width = plane.shape
    line = np.empty(width + 4, np.float32)
    for row in range(height):
        own, target, shift = plane[row], into[row], first + slope * row
        whole = int(np.floor(shift))
        start = min(max(int(np.ceil(-0.5 - shift)), 0), width)
        end = min(max(int(np.ceil(width - 0.5 - shift)), start), width)
        inner = line[2:]
        for x in range(width):
            inner[x] = own[x]
        line[0] = line[1] = own[0]
        line[width + 2] = line[width + 3] = own[width - 1]
        t = f32(shift - whole)
        u = f32(1) - t
        a, b, c, d = -t * u * u, u * (f32(1) + t * u), t * (f32(1) + t * u), -t * t * u
        target[:start] = target[end:] = fill
        if start < end:
            taps, run = line[start + whole + 1 :], target[start:end]
            for x in range(len(run)):
                run[x] = _level(
                    a * taps[x] + b * taps[x + 1] + c * taps[x + 2] + d * taps[x + 3] + f32(0.5)
                )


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
