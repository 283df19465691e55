"""A checksum of a set's bytes that does not read a large set in full.

Checkpoints hold it under the name `BYTES`, so a change to what it reads needs another name.
"""

from collections.abc import Callable, Iterable

import numpy as np
import xxhash

from batchwell._wire.batch import Array

BYTES = "bytes"
_WHOLE_BYTES, _WHOLE_PARTS = 32 << 20, 2048
_WINDOWS, _WINDOW_BYTES = 1024, 4096
_GOLDEN = 0x9E3779B97F4A7C15

Window = tuple[int, int, int]  # a part's number, a start and a length


def windows_of(sizes: Array) -> list[Window]:
    """What to read of parts with these sizes, such as files: all if that is little."""
    sizes = np.maximum(sizes, 0).astype(np.int64)
    total, present = int(sizes.sum()), np.flatnonzero(sizes)
    if total <= _WHOLE_BYTES and len(present) <= _WHOLE_PARTS:
        return [(part, 0, int(sizes[part])) for part in present.tolist()]
    # Off the even grid, which could meet the same place in every file.
    places = [((n << 64) + n * _GOLDEN % 2**64) * total // _WINDOWS >> 64 for n in range(_WINDOWS)]
    ends, windows = np.cumsum(sizes), []
    for place, part in zip(places, np.searchsorted(ends, places, "right").tolist(), strict=True):
        size = int(sizes[part])
        length = min(size, _WINDOW_BYTES)
        windows.append((part, min(place - (int(ends[part]) - size), size - length), length))
    return list(dict.fromkeys(windows))


def bytes_checksum(
    sizes: Array,
    read: Callable[[Window], bytes],
    each: Callable[[Callable[[Window], bytes], list[Window]], Iterable[bytes]] = map,
) -> str:
    """`each` is `map`, or its like on threads."""
    digest = xxhash.xxh3_64()
    for part in each(lambda window: xxhash.xxh3_64_digest(read(window)), windows_of(sizes)):
        digest.update(part)
    return digest.hexdigest()
