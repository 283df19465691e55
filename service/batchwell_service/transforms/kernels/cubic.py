"""Warps through the cubic of Pillow's, with its hard edge."""

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import address_of, inner_kernel, kernel
from batchwell_service.data.imaging.lanes import Lanes, inlined
from batchwell_service.data.items import Color
from batchwell_service.transforms.kernels.planes import f32, level

_BORDER = 2


@inner_kernel
def _weights(t: np.float32) -> tuple[np.float32, ...]:
    """Of the four pixels around a point that lies `t` beyond the second."""
    u = f32(1) - t
    return -t * u * u, u * (f32(1) + t * u), t * (f32(1) + t * u), -t * t * u


@kernel
def slide_rows(plane: Array, first: float, slope: float, fill: int, into: Array) -> None:
    """Row y is read `first + slope * y` further right."""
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
        a, b, c, d = _weights(f32(shift - whole))
        target[:start] = target[end:] = fill
        if start < end:
            taps, run = line[start + whole + 1 :], target[start:end]
            for x in range(len(run)):
                run[x] = level(
                    a * taps[x] + b * taps[x + 1] + c * taps[x + 2] + d * taps[x + 3] + f32(0.5)
                )


def warped(planes: Array, inverse: Array, fill: Color) -> Array:
    """Any affine map. OpenCV's takes four times as long."""
    pixels = cv2.merge([*planes, planes[0]])
    pixels = cv2.copyMakeBorder(pixels, _BORDER, _BORDER, _BORDER, _BORDER, cv2.BORDER_REPLICATE)
    _warp(pixels, inverse, np.array(fill), into := np.empty(planes.shape, np.uint8))
    return into


@inlined
def _blend(corner: Lanes, stride: Lanes, across: Lanes, down: Lanes) -> Lanes:
    """The levels, a byte each, from 4 x 4 pixels of 4 bytes. Each weight is there 4 times."""
    rows = [
        (corner + stride * y).load(np.uint8, 16).to(np.int32).to(f32) * (down + 16 * y).load(f32)
        for y in range(4)
    ]
    sums = (rows[0] + rows[1] + (rows[2] + rows[3])) * across.load(f32, 16)
    sums = sums[:8] + sums[8:]
    return (sums[:4] + sums[4:] + 0.5).to(np.int32).to_bytes().view(np.uint32)


@kernel
def _warp(pixels: Array, inverse: Array, fill: Array, into: Array) -> None:
    (_, height, width), stride = into.shape, pixels.strides[0]
    weights = np.empty((256, 4, 4), np.float32)  # by the parts of a pixel
    for part in range(256):
        for tap, weight in enumerate(_weights(f32(part / 256))):
            weights[part, tap] = weight
    # Places count from the picture's outer corner, in 2**-32 of a pixel.
    right, down = int(inverse[0, 0] * 2**32), int(inverse[1, 0] * 2**32)
    outside, to_taps = fill[0] | fill[1] << 8 | fill[2] << 16, 2**31 + 2**23
    for row in range(height):
        x = int((inverse[0, 1] * row + inverse[0, 2] + 0.5) * 2**32)
        y = int((inverse[1, 1] * row + inverse[1, 2] + 0.5) * 2**32)
        red, green, blue = into[0, row], into[1, row], into[2, row]
        first, table = address_of(pixels), address_of(weights)
        for column in range(width):
            levels = outside
            if np.uint64(x) < np.uint64(width << 32) and np.uint64(y) < np.uint64(height << 32):
                left, top = x + to_taps >> 24, y + to_taps >> 24
                corner = first + (top >> 8) * stride + (left >> 8) * 4
                levels = _blend(corner, stride, table + (left & 255) * 64, table + (top & 255) * 64)
            red[column], green[column], blue[column] = levels, levels >> 8, levels >> 16
            x, y = x + right, y + down
