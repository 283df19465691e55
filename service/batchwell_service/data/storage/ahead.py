"""Starts a batch's slow reads together, before they are needed."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from batchwell_service.data.scanning import CONCURRENT_READS

MAX_BYTES_AHEAD = 128 << 20


class Wish(NamedTuple):
    key: Hashable
    size: int
    read: Callable[[], bytes]


class ReadAhead:
    """Reads start until they come to MAX_BYTES_AHEAD; others as those are taken."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(CONCURRENT_READS, "batchwell-read")
        self._waiting: dict[Hashable, Wish] = {}
        self._started: dict[Hashable, tuple[int, Future[bytes]]] = {}
        self._takers: collections.Counter[Hashable] = collections.Counter()
        self._bytes = 0
        self._is_extending = False

    @property
    def is_in_use(self) -> bool:
        """Whether the present batch has slow reads."""
        return bool(self._takers)

    def expect(self, wishes: Iterable[Wish | None]) -> None:
        """Begins a batch, and drops what an abandoned one left behind."""
        wanted = [wish for wish in wishes if wish]
        if not self._is_extending:
            self._waiting, self._takers = {}, collections.Counter()
            keys = {wish.key for wish in wanted}
            for key, (size, future) in list(self._started.items()):
                # A failure may be of any age, and must not make a bad sample of a sound file.
                if key not in keys or (future.done() and future.exception()):
                    del self._started[key]
                    self._bytes -= size
                    future.cancel()
        self._takers.update(wish.key for wish in wanted)
        self._waiting.update((wish.key, wish) for wish in wanted if wish.key not in self._started)
        self._start_more()

    def set_aside(self) -> Callable[[], None]:
        """For a batch that pauses. Its reads go on, and the function makes them present again."""
        state = self._waiting, self._started, self._takers, self._bytes
        self._waiting, self._started, self._takers, self._bytes = {}, {}, collections.Counter(), 0

        def take_up() -> None:
            self.expect([])
            self._waiting, self._started, self._takers, self._bytes = state

        return take_up

    @contextlib.contextmanager
    def extending(self) -> Iterator[None]:
        """What is expected in here belongs to the next batch, and follows the present one's."""
        self._is_extending = True
        try:
            yield
        finally:
            self._is_extending = False

    def take(self, key: Hashable, read: Callable[[], bytes]) -> bytes:
        if key not in self._started:
            self._waiting.pop(key, None)
            return read()
        size, future = self._started[key]
        self._takers[key] -= 1
        if future.exception() or not self._takers[key]:  # so that a retry asks again
            del self._started[key]
            self._bytes -= size
            self._start_more()
        return future.result()

    def _start_more(self) -> None:
        while self._waiting and self._bytes < MAX_BYTES_AHEAD:
            key, size, read = self._waiting.pop(next(iter(self._waiting)))
            self._started[key] = size, self._threads.submit(read)
            self._bytes += size
