"""The shared memory on which a worker leaves the large arrays of one batch at a time.

Its pages serve batch after batch, and do not count against the size of /dev/shm. The trainer copies
the arrays off, so that they are its own.
"""

import collections
import contextlib
import ctypes
import mmap
import os
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from batchwell._buffers import BufferPool
from batchwell.wire.batch import Array

SMALLEST = 32 << 10  # below this, the pipe is quicker
_ALIGNMENT = 64
_MOST_SPARE_BYTES = 256 << 20
_MFD_CLOEXEC = 1
_MADV_POPULATE_WRITE = 23  # from Linux 5.14


class Spot(NamedTuple):
    offset: int
    size: int


class Memories:
    """The trainer's side. It keeps shelves and batches' memory from one epoch for the next."""

    def __init__(self) -> None:
        self._spare: collections.deque[tuple[Connection, int]] = collections.deque()
        self._pid = os.getpid()
        self._buffers, self._allocating = BufferPool(), threading.Lock()

    def __reduce__(self) -> Any:
        return Memories, ()

    def allocate(self, size: int) -> Array:
        with self._allocating:
            return self._buffers.allocate((size,), np.dtype(np.uint8))

    def take(self) -> Connection | None:
        """A Connection, since multiprocessing knows how to hand that to a child."""
        with contextlib.suppress(IndexError):
            if self._pid == os.getpid():
                return self._spare.pop()[0]
        return None if (descriptor := _memory_file()) < 0 else Connection(descriptor)

    def give_back(self, memory: Connection) -> None:
        size = 0
        if sys.platform == "linux":
            size = os.fstat(memory.fileno()).st_blocks * 512
        if size and size + sum(size for _, size in self._spare.copy()) <= _MOST_SPARE_BYTES:
            self._spare.append((memory, size))
        else:
            memory.close()

    def clear(self) -> None:
        self._spare.clear()
        self._buffers = BufferPool()


def _memory_file() -> int:
    """Negative if there can be none. Asked of libc, since conda's Pythons lack os.memfd_create."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    return int(create(b"batchwell", _MFD_CLOEXEC)) if create else -1


def copy_off(memory: Connection, spot: Spot, target: Array) -> None:
    done = 0
    if sys.platform == "linux":  # no other system has a shelf
        while done < spot.size:  # one read gives 2 GiB at most
            done += os.preadv(memory.fileno(), [target[done:].data], spot.offset + done)


class Shelf:
    """The worker's side. The trainer writes to `receipts` when it has taken a batch off."""

    def __init__(self, memory: Connection, receipts: Connection) -> None:
        self._memory, self._receipts = memory, receipts
        self._mapping: mmap.mmap | None = None
        self._floor = self._end = self._populated = 0
        self._lent: list[tuple[weakref.ref[Array], int, Spot]] = []  # with its address
        self.is_full = False

    def clear(self) -> None:
        if any(array() is not None for array, _, _ in self._lent):
            self._floor = self._end  # the user's code keeps what it collated, so that must stay
        self._end, self._lent = self._floor, []

    def put(self, data: memoryview) -> Spot:
        source = np.frombuffer(data, np.uint8)
        address = source.ctypes.data
        for array, start, spot in self._lent:
            is_mapped = array() is not None  # else other data may have taken its address
            if is_mapped and start <= address and address + source.size <= start + spot.size:
                return Spot(spot.offset + address - start, source.size)
        target, spot = self._reserve(source.size)
        np.copyto(target, source)
        return spot

    def lend(self, size: int) -> Array | None:
        """Memory that `put` need not copy, unless the user's code has kept some before."""
        if self._floor:
            return None
        target, spot = self._reserve(size)
        self._lent.append((weakref.ref(target), target.ctypes.data, spot))
        return target

    def is_free(self) -> bool:
        """Whether the trainer has taken the last batch off, so that `lend` would not wait."""
        if self.is_full and self._receipts.poll():
            self._await_receipt()
        return not self.is_full

    def _await_receipt(self) -> None:
        self._receipts.recv_bytes()
        self.is_full = False

    def _reserve(self, size: int) -> tuple[Array, Spot]:
        if self.is_full:
            self._await_receipt()
        spot = Spot(-(-self._end // _ALIGNMENT) * _ALIGNMENT, size)
        self._end = spot.offset + size
        if self._mapping is None or self._end > len(self._mapping):
            length = max(4 * self._end, os.fstat(self._memory.fileno()).st_size)
            os.ftruncate(self._memory.fileno(), length)  # only pages in use take memory
            self._mapping, self._populated = mmap.mmap(self._memory.fileno(), length), 0
        if self._end > self._populated:  # at once, which is cheaper than a fault for each page
            start, self._populated = spot.offset - spot.offset % mmap.PAGESIZE, self._end
            with contextlib.suppress(OSError):
                if sys.platform == "linux":
                    self._mapping.madvise(_MADV_POPULATE_WRITE, start, self._end - start)
        return np.frombuffer(self._mapping, np.uint8, size, spot.offset), spot
