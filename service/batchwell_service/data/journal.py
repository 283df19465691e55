"""Notes a scan's results as they come, so that an interrupted scan goes on where it was."""

import contextlib
import os
import struct
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import xxhash

_HEAD = struct.Struct("<QQI")  # a result's key, its length, and a checksum of both key and result


class Journal:
    """One file that only grows. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        keys, starts, end = array("Q"), array("q"), 0
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while len(head := file.read(_HEAD.size)) == _HEAD.size:
                key, length, checksum = _HEAD.unpack(head)
                if length > size - end or _checksum(key, file.read(length)) != checksum:
                    break
                keys.append(key)
                starts.append(end)
                end += _HEAD.size + length
        if end < size:  # a crash has torn the last result
            self._file.truncate(end)
        order = np.argsort(keys)
        self._keys, self._starts = np.asarray(keys)[order], np.asarray(starts)[order]

    def recall(self, key: int, work: Callable[[], bytes]) -> bytes:
        """An earlier scan's result, else that of `work`. `key` hashes all that it depends on."""
        if (result := self.find(key)) is None:
            self.note([(key, result := work())])
        return result

    def find(self, key: int) -> bytes | None:
        if len(self._keys):
            at = int(self._keys.searchsorted(np.uint64(key)))
            if at < len(self._keys) and int(self._keys[at]) == key:
                start, descriptor = int(self._starts[at]), self._file.fileno()
                _, length, _ = _HEAD.unpack(os.pread(descriptor, _HEAD.size, start))
                return os.pread(descriptor, length, start + _HEAD.size)
        return None

    def note(self, results: Iterable[tuple[int, bytes]]) -> None:
        packed = [_HEAD.pack(key, len(it), _checksum(key, it)) + it for key, it in results]
        with contextlib.suppress(OSError):  # a full disk is reported when the index is written
            self._file.write(b"".join(packed))

    def close(self) -> None:
        self._file.close()


def _checksum(key: int, result: bytes) -> int:
    return xxhash.xxh3_64_intdigest(result, key) & 0xFFFFFFFF


def key_of(*parts: object) -> int:
    """Of strings and whole numbers."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())
