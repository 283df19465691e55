"""Pictures in memory that processes share.

It fills once and never evicts. A shuffled epoch asks for every picture once, so any policy that
evicts throws out what is about to be asked for, and this one hits as often as the share that fits.
It also lets readers do without locks or copies.

    counters | slots: a hash table of entries' offsets, by item | entries: a header, then pixels

A writer reserves an entry under a lock, fills it, and only then marks it whole. If it dies in
between, the next process that makes this picture writes the same bytes to the same place.
"""

import contextlib
import fcntl
import math
import mmap
import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from batchwell.wire.batch import Array
from batchwell_service.data.imaging.picture import Picture

_USED, _ENTRIES, _FIRST_SLOT = 0, 1, 8  # words
_HEADER = struct.Struct("=8q")  # is whole, item, key, three sides, the original's two
_SLOTS_AN_ITEM, _BYTES_A_SLOT = 8, 512
_LOCK_PAUSES = (0, 0.0002, 0.001, 0.005)  # a holder that takes longer may be frozen


class Entry(NamedTuple):
    array: Array  # read-only
    size: tuple[int, int]  # two numbers that were kept with it, such as the file's size


class PictureCache:
    """A picture is named by its item, its files' version and `what`: all else that decides it."""

    def __init__(
        self,
        descriptor: int | None = None,
        items: int = 0,
        version_of: Callable[[int, bool], object] = lambda item, is_cached: None,
    ) -> None:
        """Without a descriptor it holds nothing. `version_of` is `Source.item_version`."""
        self._version_of = version_of
        self._versions: dict[int, object] = {}
        self.hits = self.misses = self._capacity = self._slots = 0
        if descriptor is not None:
            self._descriptor, self._capacity = descriptor, os.fstat(descriptor).st_size // 8 * 8
            self._slots = min(max(_SLOTS_AN_ITEM * items, 4096), self._capacity // _BYTES_A_SLOT)
            self._first_entry = _aligned(8 * (_FIRST_SLOT + self._slots))
            memory = memoryview(mmap.mmap(descriptor, self._capacity))
            self._words, self._bytes = memory.cast("q"), memory.toreadonly()

    @property
    def is_on(self) -> bool:
        return bool(self._slots)

    def begin_batch(self) -> None:
        self.hits = self.misses = 0
        self._versions.clear()

    def picture(self, item: int, what: object, open_it: Callable[[], Picture]) -> Picture:
        """A decoded picture, which is kept if there is room."""
        if entry := self.find(item, what):
            return Picture.of(entry.array)
        picture = open_it()
        if not self.admits(3 * math.prod(picture.shape)):
            return picture
        pixels = picture.whole()
        self.keep(item, what, pixels, picture.shape)
        return Picture.of(pixels)

    def find(self, item: int, what: object) -> Entry | None:
        entry = self.peek(item, what)
        if self._slots:
            self.hits, self.misses = self.hits + bool(entry), self.misses + (not entry)
        return entry

    def peek(self, item: int, what: object) -> Entry | None:
        """Like `find`, for what does not count towards the hit rate."""
        offset = self._look_up(item, self._key(item, what))[1] if self._slots else 0
        if not offset or not self._words[offset // 8]:
            return None
        *shape, height, width = _HEADER.unpack_from(self._bytes, offset)[3:]
        return Entry(
            np.ndarray(shape, np.uint8, self._bytes, offset + _HEADER.size), (height, width)
        )

    def holds(self, item: int) -> bool:
        """Whether it has the item in some form, so that reading it ahead would likely be waste."""
        return bool(self._slots) and any(
            offset and _HEADER.unpack_from(self._bytes, offset)[:2] == (1, item)
            for _, offset in self._chain(item)
        )

    def admits(self, size: int) -> bool:
        if not self._slots or self._words[_ENTRIES] >= 0.75 * self._slots:
            return False
        return self._first_entry + self._words[_USED] + _HEADER.size + size <= self._capacity

    def keep(self, item: int, what: object, array: Array, size: tuple[int, int]) -> None:
        """Takes uint8 of three dimensions. If that fails, the picture is just made again."""
        with contextlib.suppress(OSError):
            if offset := self._reserve(item, self._key(item, what), array.shape, size):
                rest, at = np.ascontiguousarray(array).reshape(-1).data, offset + _HEADER.size
                while rest:  # a write is quicker than a fault for each page
                    written = os.pwrite(self._descriptor, rest, at)
                    rest, at = rest[written:], at + written
                self._words[offset // 8] = 1

    def _key(self, item: int, what: object) -> int:
        # Asked before the file is read, so that older pixels never get a newer version.
        if item not in self._versions:
            self._versions[item] = self._version_of(item, self.holds(item))
        return xxhash.xxh3_64_intdigest(repr((what, self._versions[item])).encode()) >> 1

    def _reserve(self, item: int, key: int, shape: tuple[int, ...], size: tuple[int, int]) -> int:
        with self._locked():
            slot, offset = self._look_up(item, key)
            if not offset and self.admits(math.prod(shape)):
                offset = self._first_entry + self._words[_USED]
                self._words[_USED] += _aligned(_HEADER.size + math.prod(shape))
                self._words[_ENTRIES] += 1
                os.pwrite(self._descriptor, _HEADER.pack(0, item, key, *shape, *size), offset)
                self._words[slot] = offset
            return offset

    def _chain(self, item: int) -> Iterator[tuple[int, int]]:
        """The slots that may hold the item, with their offsets. The last is free: its is 0."""
        slot, offset = xxhash.xxh3_64_intdigest(item.to_bytes(8)), 1
        while offset:
            slot = (slot + 1) % self._slots
            offset = self._words[_FIRST_SLOT + slot]
            yield _FIRST_SLOT + slot, offset

    def _look_up(self, item: int, key: int) -> tuple[int, int]:
        return next(
            (slot, offset)
            for slot, offset in self._chain(item)
            if not offset or _HEADER.unpack_from(self._bytes, offset)[1:3] == (item, key)
        )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The kernel frees this lock when its holder dies. Raises OSError if it stays taken."""
        for pause in _LOCK_PAUSES:
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(pause)
        else:
            raise BlockingIOError
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def _aligned(size: int) -> int:
    return -(-size // 64) * 64
