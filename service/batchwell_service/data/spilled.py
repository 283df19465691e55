"""Texts that a scan keeps on disk until it needs them."""

import os
import tempfile
import weakref
from array import array as typed_array
from collections.abc import Iterator, Sequence

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.index_cache import scans_cache_dir, unwritable

_IN_MEMORY = 1 << 22  # bytes, so that a small scan needs no file


class SpilledTexts:
    """Add them all, then read them by their numbers."""

    def __init__(self) -> None:
        self._starts = typed_array("q", [0])
        self._latest, self._written, self._descriptor = bytearray(), 0, -1

    def extend(self, texts: Sequence[bytes]) -> None:
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        self._starts.frombytes((self._starts[-1] + np.cumsum(lengths)).tobytes())
        self._latest += b"".join(texts)
        if len(self._latest) > _IN_MEMORY:
            try:
                self._spill()
            except OSError as error:
                raise unwritable(scans_cache_dir(), error) from None

    def _spill(self) -> None:
        if self._descriptor < 0:
            with tempfile.TemporaryFile(dir=scans_cache_dir()) as file:
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        while self._latest:
            count = os.write(self._descriptor, self._latest)
            self._written += count
            del self._latest[:count]

    def __getitem__(self, number: int) -> bytes:
        start, end = self._starts[number], self._starts[number + 1]
        if start < self._written:
            return os.pread(self._descriptor, end - start, start)
        return bytes(self._latest[start - self._written : end - self._written])

    def lengths(self) -> Array:
        return np.diff(self._starts)

    def each(self, numbers: Array) -> Iterator[bytes]:
        return map(self.__getitem__, np.ascontiguousarray(numbers).data)
