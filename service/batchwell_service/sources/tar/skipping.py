"""Reads a remote shard for its scan, which needs only headers, texts and each picture's head."""

import io
import time
from collections.abc import Callable
from typing import BinaryIO

_RANGE_BYTES, _BLOCK_BYTES = 24 << 10, 4 << 20
_FIRST_GUESS = 512 << 10  # bytes that a server sends in the time that a request takes
_LEAST_GAP = 128 << 10  # below which ranges would only add to a bucket's bill


class SkippingFile:
    """Asks for ranges where the gaps between them would take longer than a request. Else blocks."""

    def __init__(self, file: BinaryIO, clock: Callable[[], float] = time.perf_counter) -> None:
        """Each of `file`'s reads is one request."""
        self._file, self._clock = file, clock
        self._at = self._start = 0
        self._held = b""
        self._gap = 0.0  # the recent mean of those that a range would not span
        self._end_of_last = 0
        self._latency, self._seconds_a_byte = float("inf"), 0.0

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int) -> int:
        self._at = offset
        return offset

    def read(self, length: int) -> bytes:
        if (gap := self._at - self._end_of_last) >= io.DEFAULT_BUFFER_SIZE // 8:
            self._gap += (gap - self._gap) / (8 if self._gap else 1)
        elif gap > 0:
            self._gap *= 0.97  # a run of small members
        offset = self._at - self._start
        if not 0 <= offset <= len(self._held):
            self._start, self._held, offset = self._at, b"", 0
        if (lacking := offset + length - len(self._held)) > 0:
            more = self._request(self._start + len(self._held), lacking)
            self._start, self._held, offset = self._at, self._held[offset:] + more, 0
        data = self._held[offset : offset + length]
        self._at += len(data)
        self._end_of_last = max(self._end_of_last, self._at)
        return data

    def _request(self, start: int, least: int) -> bytes:
        is_range = not start or self._gap >= self._break_even()
        began = self._clock()
        self._file.seek(start)
        data = self._file.read(max(least, _RANGE_BYTES if is_range else _BLOCK_BYTES))
        seconds = self._clock() - began
        if len(data) >= _BLOCK_BYTES:
            self._seconds_a_byte = max(seconds - self._latency, 1e-9) / len(data)
        elif data:
            self._latency = min(self._latency, seconds)
        return data

    def _break_even(self) -> float:
        """When many shards fill the link, blocks get slower, and so ranges win sooner."""
        if not self._seconds_a_byte:
            return _FIRST_GUESS
        return min(max(self._latency / self._seconds_a_byte, _LEAST_GAP), _BLOCK_BYTES)
