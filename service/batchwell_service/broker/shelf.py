"""Shared memory for the embedded broker's batches, which is used again and read without a copy."""

import collections
import mmap
import os
import weakref

import numpy as np

from batchwell.wire.frames import MAX_FRAME, Buffer
from batchwell_service.base.memory_file import memory_file

_MAX_IDLE_BYTES = 256 << 20


class _Memory:
    def __init__(self) -> None:
        self.file = memory_file()
        self.map: mmap.mmap | None = None

    def free(self) -> None:
        self.file.truncate(0)  # first, since a process that the trainer forked may hold it open
        self.file.close()


class Shelf:
    """Fresh pages cost more than filling them, so the memory of a large batch serves the next."""

    def __init__(self, most_idle: int) -> None:
        self._most_idle = most_idle
        self._idle: collections.deque[_Memory] = collections.deque()  # any thread may append

    def take(self) -> "Stored":
        return Stored(self, self._idle.pop() if self._idle else _Memory())

    def clear(self) -> None:
        while self._idle:
            self._idle.pop().free()

    def close(self) -> None:
        self._most_idle = 0
        self.clear()

    def _give_back(self, memory: _Memory, owner: int) -> None:
        if os.getpid() != owner:
            return
        size = len(memory.map or b"")
        if len(self._idle) < min(self._most_idle, _MAX_IDLE_BYTES // size):
            self._idle.append(memory)
        else:
            memory.free()


class Stored:
    """Where one attempt writes its frames, from the start of the file."""

    def __init__(self, shelf: Shelf, memory: _Memory) -> None:
        self._shelf, self._memory = shelf, memory
        self.descriptor = memory.file.fileno()
        self._view: memoryview | None = None

    def finish(self, size: int) -> None:
        memory = self._memory
        if size <= MAX_FRAME or (memory.map and len(memory.map) > 1.25 * size):
            memory.map = None
            memory.file.truncate(size)  # or it would hold more than the budget knows of
        if size > MAX_FRAME:
            if not memory.map or len(memory.map) < size:
                memory.map = mmap.mmap(self.descriptor, size, access=mmap.ACCESS_READ)
            # It is written again only when no frame that was handed out refers to it any more.
            root = np.frombuffer(memory.map, np.uint8, size)
            weakref.finalize(root, self._shelf._give_back, memory, os.getpid()).atexit = False
            self._view = root.data

    def frames(self, first: int, count: int) -> list[Buffer]:
        if self._view is None:
            return [os.pread(self.descriptor, MAX_FRAME, 0)]
        return [
            self._view[n * MAX_FRAME : (n + 1) * MAX_FRAME] for n in range(first, first + count)
        ]

    def free(self) -> None:
        if self._view is None:
            self._memory.free()
        self._view = None
