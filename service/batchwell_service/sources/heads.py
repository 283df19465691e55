"""What a scan learns from the beginning of a picture's file."""

import struct
from collections.abc import Callable

import numpy as np
import xxhash

from batchwell.wire.batch import Array
from batchwell.wire.errors import Changed
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.imaging.header import UNKNOWN, upright_size
from batchwell_service.data.index import LOCAL, Index
from batchwell_service.data.storage.base import MAX_FILE_BYTES, Store

HASHED_BYTES = 1 << 14  # never change it: the hashes end up in checkpoints
HEAD = struct.Struct("<iiI")  # the result of `read_head`, for a journal
KEYS = f"{LOCAL}keys"  # for each file a hash of its name and state, beside `sizes` and `heads`


def read_head(read: Callable[[int], bytes], file_size: int) -> tuple[int, int, int]:
    """Height, width and a hash of the first bytes. `read(n)` returns the file's first n bytes."""
    if not 0 < file_size <= MAX_FILE_BYTES:
        return *UNKNOWN, 0
    first = read(length := min(file_size, HASHED_BYTES))
    size = upright_size(lambda n: first[:n] if n <= length else read(n), file_size)
    return *size, _hash(first)


def _hash(first: bytes) -> int:
    return xxhash.xxh3_64_intdigest(first) & 0xFFFFFFFF


def refuse_other_head(picture: bytes, scanned: int, name: Callable[[], str]) -> bytes:
    """Sizes and times cannot tell a copy on this machine from the file that another scanned."""
    if picture and _hash(picture[:HASHED_BYTES]) != scanned:
        raise Changed(
            f"{name()} is not what it was when it was scanned; copy it again, or give its file a "
            "new time and run `batchwell reload`"
        )
    return picture


def read_file_head(store: Store, name: str, file_size: int) -> bytes:
    """A packed HEAD."""

    def beginning(length: int) -> bytes:
        data, _ = store.read(name, 0, length)
        if len(data) < length and store.is_remote:  # or the index would keep it as a bad sample
            raise OSError(f"{store.where(name)} was cut short during the scan; start again")
        return data

    return HEAD.pack(*read_head(beginning, file_size))


def earlier_heads(keys: Array, previous: Index | None) -> tuple[Array, Array, Array]:
    """Where the last index has each of these files, or -1, and their sizes and hashes."""
    sizes, heads = np.zeros((len(keys), 2), np.int32), np.zeros(len(keys), np.uint32)
    if not previous or not len(previous.arrays.get(KEYS, ())):
        return np.full(len(keys), -1), sizes, heads
    known, first = np.unique(previous[KEYS], return_index=True)
    at = np.searchsorted(known, keys).clip(max=len(known) - 1)
    places = np.where(known[at] == keys, first[at], -1)
    sizes[places >= 0] = previous["sizes"][places[places >= 0]]
    heads[places >= 0] = previous["heads"][places[places >= 0]]
    return places, sizes, heads


def heads_checksum(heads: Array) -> dict[str, str]:
    return {"heads": fingerprint(heads)}
