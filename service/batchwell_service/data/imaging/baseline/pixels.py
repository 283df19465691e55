"""Turns planes of Y, Cb and Cr into BGR pixels, with libjpeg's smooth upsampling and rounding."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import address_of, kernel
from batchwell_service.data.imaging.lanes import Lanes, inlined, joined
from batchwell_service.data.imaging.picture import Box

RUN = 32  # pixels at a time


def _fixed(factor: float) -> int:
    return round(factor * 65536)


def _scaled(values: Lanes, factor: int) -> Lanes:
    """values * factor / 65536, rounded, without leaving 16 bits."""
    return ((values + values).to(np.int32) * factor >> 16).to(np.int16) + 1 >> 1


@inlined
def _convert_run(luma: Lanes, blue: Lanes, red: Lanes, target: Lanes) -> None:
    y = luma.load(np.uint8, RUN).to(np.int16)
    cb, cr = (each.load(np.uint8, RUN).to(np.int16) - 128 for each in (blue, red))
    # Whole multiples are taken out, so that each factor fits 16 bits.
    b = y + cb + cb + _scaled(cb, _fixed(1.772) - 2 * 65536)
    r = y + cr + _scaled(cr, _fixed(1.402) - 65536)
    mixed = cb.to(np.int32) * -_fixed(0.34414) + cr.to(np.int32) * (65536 - _fixed(0.71414))
    g = y - cr + (mixed + 32768 >> 16).to(np.int16)
    planes = joined([each.to_bytes() for each in (b, g, r, r)])
    target.store(planes[[RUN * c + x for x in range(RUN) for c in range(3)]])


@kernel
def _widen(near: Array, far: Array, tall: int, sums: Array, pairs: Array) -> None:
    """Doubles a row of chroma. Each new value is 3/4 its nearest and 1/4 the next, each way."""
    count, inner = len(pairs), sums[1:]
    for x in range(count):
        inner[x] = 3 * near[x] + far[x]
    sums[0], inner[count] = inner[0], inner[count - 1]
    left, right = (8, 7) if tall == 2 else (4, 8)
    after = sums[2:]
    for x in range(count):
        first = np.uint16(3 * inner[x] + sums[x] + left) >> 4
        pairs[x] = first | np.uint16(3 * inner[x] + after[x] + right) >> 4 << 8  # little-endian


@kernel
def to_bgr(
    luma: Array, chroma: Array, tall: int, wide: int, box: Box, span: tuple[int, int], pixels: Array
) -> None:
    """Fills a span of the rows of `box`, which is at least RUN wide.

    The planes begin at the box's corner, and are rings whose heights are powers of two.
    """
    height, width = box[2] - box[0], box[3] - box[1]
    rows, columns, ring = -(-height // tall), -(-width // wide), chroma.shape[1] - 1
    sums, widened = np.empty(columns + 2, np.uint16), np.empty((2, columns), np.uint16)
    for y in range(span[0], min(span[1], height)):
        near = y >> tall - 1 & ring
        blue = address_of(chroma) + near * chroma.strides[1]
        red = blue + chroma.strides[0]
        if wide == 2:
            far = min(max(y // 2 + (1 if y % 2 else -1), 0), rows - 1) & ring if tall == 2 else near
            for plane in range(2):
                _widen(chroma[plane, near], chroma[plane, far], tall, sums, widened[plane])
            blue, red = address_of(widened), address_of(widened) + widened.strides[0]
        grey = address_of(luma) + (y & len(luma) - 1) * luma.strides[0]
        target = address_of(pixels) + (box[0] + y) * pixels.strides[0] + 3 * box[1]
        for start in range(0, width, RUN):
            x = min(start, width - RUN)
            _convert_run(grey + x, blue + x, red + x, target + 3 * x)
