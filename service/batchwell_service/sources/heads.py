"""What a scan learns from the beginning of a picture's file."""

import struct
from collections.abc import Callable

import xxhash

from batchwell.wire.batch import Array
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.imaging.header import UNKNOWN, upright_size
from batchwell_service.data.storage.base import MAX_FILE_BYTES

HASHED_BYTES = 1 << 14  # never change it: the hashes end up in checkpoints
HEAD = struct.Struct("<iiI")  # the result of `read_head`, for a journal


def read_head(read: Callable[[int], bytes], file_size: int) -> tuple[int, int, int]:
    """Height, width and a hash of the first bytes. `read(n)` returns the file's first n bytes."""
    if not 0 < file_size <= MAX_FILE_BYTES:
        return *UNKNOWN, 0
    first = read(length := min(file_size, HASHED_BYTES))
    size = upright_size(lambda n: first[:n] if n <= length else read(n), file_size)
    return *size, xxhash.xxh3_64_intdigest(first) & 0xFFFFFFFF


def heads_checksum(heads: Array) -> dict[str, str]:
    return {"heads": fingerprint(heads)}
