"""Decodes COCO's run-length masks, touching only the pixels that are set."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import kernel


@kernel
def paint_runs(text: Array, mask: Array) -> bool:
    """Sets the runs of a compressed `counts` string in `mask`. False if they don't fit it.

    Runs go down the columns and alternate between 0 and 1. A length is written five bits a
    character, lowest first, and from the fourth on as its difference from the one before last.
    """
    height, width = mask.shape
    lengths = np.zeros(2, np.int64)
    run = at = number = shift = 0
    for character in text:
        bits = int(np.int64(character)) - 48
        number |= (bits & 31) << shift
        shift += 5
        if bits & 32:
            continue
        if bits & 16:
            number -= 1 << shift
        length = lengths[run % 2] = number + (lengths[run % 2] if run > 2 else 0)
        if length < 0 or length > height * width - at:
            return False
        if run % 2:
            column, row = divmod(at, height)
            for _ in range(length):
                mask[row, column] = 1
                column, row = (column + 1, 0) if row + 1 == height else (column, row + 1)
        run, at, number, shift = run + 1, at + length, 0, 0
    return bool(at == height * width)
