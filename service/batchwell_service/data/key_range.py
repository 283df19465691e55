"""Picks a range of a shuffle's keys, without the memory for all of them."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.hashing import GOLDEN_RATIO, MULTIPLIERS, SHIFTS
from batchwell_service.data.compiled import threaded_kernel

_BLOCK = 1024


@threaded_kernel
def pick_keys(
    count: int, salt: np.uint64, least: np.uint64, most: np.uint64, into: Array
) -> tuple[int, int]:
    """Of `hashed(arange(count), salt)`: how many lie below the range, and how many within it.

    Those within it go to `into`, as far as they fit.
    """
    below, within, keys = 0, 0, np.empty(_BLOCK, np.uint64)
    for first in range(0, count, _BLOCK):
        length = min(_BLOCK, count - first)
        for at in range(length):  # a loop of its own, which is vectorised
            key = np.uint64(first + at) * np.uint64(GOLDEN_RATIO) + salt
            key = (key ^ key >> np.uint64(SHIFTS[0])) * np.uint64(MULTIPLIERS[0])
            key = (key ^ key >> np.uint64(SHIFTS[1])) * np.uint64(MULTIPLIERS[1])
            key ^= key >> np.uint64(SHIFTS[2])
            keys[at] = key
            below += int(key < least)
        for at in range(length):
            if keys[at] - least <= most - least:
                if within < len(into):
                    into[within] = keys[at]
                within += 1
    return below, within
