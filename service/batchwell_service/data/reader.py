"""What a process reads a pipeline's items with: its read-ahead, its cache, its clock and a log."""

import collections
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import xxhash

from batchwell.wire.batch import Array
from batchwell_service.data.cache import PictureCache
from batchwell_service.data.imaging.picture import Box, Pair, Picture
from batchwell_service.data.items import Color, Photo
from batchwell_service.data.storage.ahead import ReadAhead

T = TypeVar("T")


class Stage:
    """Sums the wall time of `with` blocks, which must not nest."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._started


@dataclass
class ReadLog:
    # A process that hangs while this is on has met an outage, not a bad sample.
    signal_reading: Callable[[bool], None] = lambda reading: None
    # (table, file number, digest): the gateway checks that a file always has the same content.
    digests: list[tuple[str, int, int]] = field(default_factory=list)


class Reader:
    def __init__(self, ahead: ReadAhead | None = None) -> None:
        """A process's readers share `ahead`, so that its bound holds for all pipelines together."""
        self.ahead, self.cache = ahead or ReadAhead(), PictureCache()
        self.log: ReadLog | None = None
        self.begin_batch()

    def begin_batch(self) -> None:
        self.stages: dict[str, Stage] = collections.defaultdict(Stage)
        self._began = time.perf_counter()
        self.cache.begin_batch()

    def seconds(self) -> dict[str, float]:
        """By stage: read, decode, encode, store, and transform, which is all the rest."""
        timed = {name: stage.seconds for name, stage in self.stages.items()}
        return timed | {
            "transform": max(time.perf_counter() - self._began - sum(timed.values()), 0)
        }

    def is_cached(self, item: int) -> bool:
        return self.cache.holds(item)

    def watched(self, read: Callable[[], T]) -> T:
        if not (log := self.log):
            return read()
        log.signal_reading(True)
        try:
            with self.stages["read"]:
                return read()
        finally:
            log.signal_reading(False)

    def logged(self, table: str, number: int, read: Callable[[], bytes]) -> bytes:
        data = self.watched(read)
        if self.log:
            digest = xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF or 1
            self.log.digests.append((table, number, digest))
        return data

    def photo(
        self,
        item: int,
        size: Pair,
        read: Callable[[int], bytes],
        decode: Callable[[int, bytes, Color, Pair | None], Picture],
    ) -> Photo:
        """One that is in a file, and so can be cached."""

        def open_it(background: Color, needed: Pair | None) -> Picture:
            data = read(item)
            with self.stages["decode"]:
                picture = decode(item, data, background, needed)

            def part(box: Box) -> Array:
                with self.stages["decode"]:
                    return picture.part(box)

            return Picture(picture.shape, part)

        return Photo(open_it, size, self.cache, item)


class MemberReader(Reader):
    """The reader of a mix, for one of its sources, whose items and tables it keeps apart."""

    def __init__(self, whole: Reader, first_item: int) -> None:
        self._whole, self._first_item = whole, first_item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def is_cached(self, item: int) -> bool:
        return self._whole.is_cached(self._first_item + item)

    def logged(self, table: str, number: int, read: Callable[[], bytes]) -> bytes:
        return self._whole.logged(f"{self._first_item}.{table}", number, read)

    def photo(self, item: int, *rest: Any, **named: Any) -> Photo:
        return self._whole.photo(item, *rest, **named)._replace(item=self._first_item + item)
