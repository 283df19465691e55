"""A checksum of a set's bytes that does not read a large set in full.

Checkpoints hold it under the name `BYTES`, so a change to what it reads needs another name.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample
from batchwell_service.base.hashing import GOLDEN_RATIO
from batchwell_service.data.scanning import reading_in_parallel

BYTES = "bytes"
_WHOLE_BYTES, _WHOLE_PARTS = 32 << 20, 2048
_WINDOWS, _WINDOW_BYTES = 1024, 4096

Window = tuple[int, int, int]  # a part's number, a start and a length


def windows_of(sizes: Array) -> list[Window]:
    """What to read of parts with these sizes, such as files: all if that is little."""
    sizes = np.maximum(sizes, 0).astype(np.int64)
    total, present = int(sizes.sum()), np.flatnonzero(sizes)
    if total <= _WHOLE_BYTES and len(present) <= _WHOLE_PARTS:
        return [(part, 0, int(sizes[part])) for part in present.tolist()]
    # Off the even grid, which could meet the same place in every file.
    steps = ((n << 64) + n * GOLDEN_RATIO % 2**64 for n in range(_WINDOWS))
    places = [step * total // _WINDOWS >> 64 for step in steps]
    ends, windows = np.cumsum(sizes), []
    for place, part in zip(places, np.searchsorted(ends, places, "right").tolist(), strict=True):
        size = int(sizes[part])
        length = min(size, _WINDOW_BYTES)
        windows.append((part, min(place - (int(ends[part]) - size), size - length), length))
    return list(dict.fromkeys(windows))


class Parts(NamedTuple):
    """A set's bytes, as files or their like."""

    sizes: Array
    read: Callable[[int, int, int], bytes]  # takes a Window
    version: Callable[[int], object] = int  # names a part, and changes whenever its bytes do
    is_remote: bool = False

    @classmethod
    def joined(cls, each: Sequence["Parts"]) -> "Parts":
        starts = [0, *itertools.accumulate(len(parts.sizes) for parts in each)]

        def read(part: int, start: int, length: int) -> bytes:
            at = bisect.bisect_right(starts, part) - 1
            return each[at].read(part - starts[at], start, length)

        def version(part: int) -> object:
            at = bisect.bisect_right(starts, part) - 1
            return at, each[at].version(part - starts[at])

        sizes = np.concatenate([parts.sizes for parts in each])
        return cls(sizes, read, version, any(parts.is_remote for parts in each))

    def digests(self, earlier: Array | None = None) -> Array:
        """A key and a digest for each window. Those among the `earlier` result are not read."""
        known = {} if earlier is None else dict(earlier.tolist())

        def digest(window: Window) -> tuple[int, int]:
            key = xxhash.xxh3_64_intdigest(ascii((self.version(window[0]), window[1:])).encode())
            try:
                return key, known.get(key) or xxhash.xxh3_64_intdigest(self.read(*window))
            except (BadSample, PermissionError):  # reading the sample will tell of it
                return key, 0

        digests = reading_in_parallel(digest, windows_of(self.sizes), self.is_remote)
        return np.array(list(digests), np.uint64)

    def checksum(self) -> str:
        return checksum_of(self.digests())


def checksum_of(digests: Array) -> str:
    return xxhash.xxh3_64_hexdigest(digests.reshape(-1, 2)[:, 1].astype(">u8").tobytes())
