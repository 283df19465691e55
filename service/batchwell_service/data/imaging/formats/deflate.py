"""Reads a zlib stream through, for its length and its checksum, and keeps none of it."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

_STEP = 1 << 12  # of compressed bytes, which give 4 MiB at most


class Inflated(NamedTuple):
    length: int
    is_whole: bool  # it ends with a checksum


def inflate(pieces: Iterable[memoryview], most: int) -> Inflated:
    """Gives up after `most` bytes. Raises zlib.error for wrong data or a wrong checksum."""
    stream, length = zlib.decompressobj(), 0
    for piece in pieces:
        for at in range(0, len(piece), _STEP):
            if not stream.eof and length <= most:
                length += len(stream.decompress(piece[at : at + _STEP]))
    return Inflated(length, stream.eof)
