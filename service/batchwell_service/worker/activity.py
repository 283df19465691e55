"""A few shared words that tell the supervisor what a worker process is doing, or died doing."""

import contextlib
import mmap
import os
import time
from collections.abc import Iterator

_BEATS, _ROW, _DRAW, _READING, _MAKING, _PAUSE = range(6)
_SIZE = 6 * 8
_STALLED_SECONDS = 2.0


class Activity:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _SIZE)
        self._words = memoryview(mmap.mmap(descriptor, _SIZE)).cast("q")

    def enter_sample(self, row: int, draw: int) -> None:
        self._words[_DRAW], self._words[_ROW] = draw, row
        self.beat()

    def leave_sample(self) -> None:
        self._words[_ROW] = -1
        self.beat()

    def signal_reading(self, reading: bool) -> None:
        self._words[_READING] = reading
        self.beat()  # a long fetch reads in steps

    @contextlib.contextmanager
    def making_dataset(self) -> Iterator[None]:
        self._words[_MAKING] = True
        try:
            yield
        finally:
            self.beat()
            self._words[_MAKING] = False

    def ask_to_pause(self, is_asked: bool) -> None:
        """The one word that the supervisor writes."""
        self._words[_PAUSE] = is_asked

    @property
    def should_pause(self) -> bool:
        return bool(self._words[_PAUSE])

    def beat(self) -> None:
        self._words[_BEATS] = time.monotonic_ns()  # one clock for all of a machine's processes

    @property
    def beats(self) -> int:
        return self._words[_BEATS]

    @property
    def sample(self) -> tuple[int, int] | None:
        """(row, draw)"""
        return None if self._words[_ROW] < 0 else (self._words[_ROW], self._words[_DRAW])

    @property
    def is_making_dataset(self) -> bool:
        return bool(self._words[_MAKING])

    @property
    def is_reading(self) -> bool:
        return bool(self._words[_READING])

    def stalled_read(self) -> tuple[int, float] | None:
        """The row and the seconds, if a read has long made no progress."""
        sample, silence = self.sample, (time.monotonic_ns() - self.beats) / 1e9
        is_stalled = self.is_reading and silence > _STALLED_SECONDS
        return (sample[0], silence) if sample and is_stalled else None
