"""Starts slow reads before they are needed."""

import collections
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

CONCURRENT_READS = 64
_MAX_BYTES = 128 << 20
_MAX_WISHES = 4096


@dataclass
class _Wish:
    read: Callable[[], bytes]
    size: int
    takers: int = 1
    future: Future[bytes] | None = None


class ReadAhead:
    """Holds at most _MAX_BYTES; further reads start as earlier ones are taken.

    Reads are taken in about the order in which they were wished for. So when one that has not
    started is asked for, those that fill the budget belong to an abandoned batch.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(CONCURRENT_READS, "batchwell-read")
        self._started: dict[Hashable, _Wish] = {}
        self._waiting: collections.OrderedDict[Hashable, _Wish] = collections.OrderedDict()
        self._bytes = 0

    def wish(self, key: Hashable, size: int, read: Callable[[], bytes]) -> None:
        if known := self._started.get(key) or self._waiting.get(key):
            known.takers += 1
        elif len(self._waiting) < _MAX_WISHES:
            self._waiting[key] = _Wish(read, size)
            self._start_more()

    def take(self, key: Hashable, read: Callable[[], bytes]) -> bytes:
        while key in self._waiting:
            self._forget(next(iter(self._started)))
        wish = self._started.get(key)
        if wish is None or wish.future is None:
            return read()
        wish.takers -= 1
        try:
            return wish.future.result()
        except BaseException:
            wish.takers = 0  # so that a retry asks again
            raise
        finally:
            if not wish.takers:
                self._forget(key)

    def _forget(self, key: Hashable) -> None:
        self._bytes -= self._started.pop(key).size
        self._start_more()

    def _start_more(self) -> None:
        while self._waiting and self._bytes < _MAX_BYTES and len(self._started) < _MAX_WISHES:
            key, wish = self._waiting.popitem(last=False)
            wish.future = self._threads.submit(wish.read)
            self._started[key] = wish
            self._bytes += wish.size


READ_AHEAD = ReadAhead()  # one a process, so that its bounds hold for any number of sources
