"""The inverse DCT of Loeffler, Ligtenberg and Moschytz, with libjpeg's constants and rounding."""

import numpy as np

from batchwell_service.data.imaging.baseline.huffman import BLOCKS, ROW_BYTES
from batchwell_service.data.imaging.lanes import Lanes, inlined, joined

_FRACTION_BITS, _BITS_BETWEEN_PASSES = 13, 2
_CELLS = [(row, column) for row in range(8) for column in range(8)]
_ZIGZAG = sorted(_CELLS, key=lambda cell: (sum(cell), cell[1 - sum(cell) % 2]))


def _times(values: Lanes, factor: float) -> Lanes:
    return values * round(factor * (1 << _FRACTION_BITS))


def _transform(x: list[Lanes], dropped_bits: int, offset: int) -> list[Lanes]:
    rounding = (1 << dropped_bits - 1) + (offset << dropped_bits)
    high, low = ((each << _FRACTION_BITS) + rounding for each in (x[0] + x[4], x[0] - x[4]))
    turned = _times(x[2] + x[6], 0.541196100)
    outer, inner = turned + _times(x[2], 0.765366865), turned - _times(x[6], 1.847759065)
    even = [high + outer, low + inner, low - inner, high - outer]

    shared = _times(x[7] + x[3] + x[5] + x[1], 1.175875602)
    of_7_1, of_5_3 = _times(x[7] + x[1], -0.899976223), _times(x[5] + x[3], -2.562915447)
    of_7_3 = shared - _times(x[7] + x[3], 1.961570560)
    of_5_1 = shared - _times(x[5] + x[1], 0.390180644)
    odd = [
        _times(x[1], 1.501321110) + of_7_1 + of_5_1,
        _times(x[3], 3.072711026) + of_5_3 + of_7_3,
        _times(x[5], 2.053119869) + of_5_3 + of_5_1,
        _times(x[7], 0.298631336) + of_7_1 + of_7_3,
    ]
    sums = [even[at] + odd[at] for at in range(4)] + [even[at] - odd[at] for at in (3, 2, 1, 0)]
    return [each >> dropped_bits for each in sums]


@inlined
def blocks_to_pixels(coefficients: Lanes, steps: Lanes, pixels: Lanes, stride: Lanes) -> None:
    """Writes BLOCKS blocks side by side, and leaves their coefficients 0.

    `steps` is laid out as the coefficients are.
    """

    def take(row: int, column: int) -> Lanes:
        at = ROW_BYTES * _ZIGZAG.index((row, column))
        values = (coefficients + at).load(np.int16, BLOCKS)
        (coefficients + at).store(values * 0)
        return (values * (steps + at).load(np.int16, BLOCKS)).to(np.int32)

    first_bits = _FRACTION_BITS - _BITS_BETWEEN_PASSES
    columns = [_transform([take(y, x) for y in range(8)], first_bits, 0) for x in range(8)]
    for y in range(8):
        row = _transform(
            [each[y] for each in columns], _FRACTION_BITS + _BITS_BETWEEN_PASSES + 3, 128
        )
        order = [BLOCKS * x + block for block in range(BLOCKS) for x in range(8)]
        (pixels + stride * y).store(joined(row).to_bytes()[order])
