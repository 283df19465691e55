"""Recycles the memory of large arrays, since fresh pages cost more than filling them."""

import collections
import contextlib
import math
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np

from batchwell.wire.batch import Array

_SMALLEST = 1 << 20
_MAX_IDLE_BLOCKS = 12
_MAX_IDLE_BYTES = 512 << 20
_MADV_HUGEPAGE, _MADV_WIPEONFORK, _MADV_KEEPONFORK = 14, 18, 19
_forks = 0


class BufferPool:
    """A block comes back only when no array or tensor refers to it any more."""

    def __init__(self) -> None:
        # Any thread's finalizer may append, and rival streams may remove at the same time.
        self._idle: collections.deque[mmap.mmap] = collections.deque(maxlen=_MAX_IDLE_BLOCKS)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST:
            return np.empty(shape, dtype)
        block = self._reuse(size) or _fresh_block(size)
        # numpy makes this array the base of every view of it, however indirect.
        root = np.frombuffer(block, np.uint8, size)
        weakref.finalize(root, _give_back, weakref.ref(self), block, _forks).atexit = False
        return root.view(dtype).reshape(shape)

    def _reuse(self, size: int) -> mmap.mmap | None:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._idle)):
                block = self._idle.popleft()
                if size <= len(block) <= 1.25 * size:
                    _advise(block, _MADV_KEEPONFORK)
                    return block
                self._idle.append(block)
        return None


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def _give_back(owner: "weakref.ref[BufferPool]", block: mmap.mmap, forks: int) -> None:
    if forks != _forks:  # a child shares its pages, and copying each costs more than fresh ones
        return
    if (pool := owner()) and sum(map(len, pool._idle.copy())) < _MAX_IDLE_BYTES:
        _advise(block, _MADV_WIPEONFORK)  # or after a fork, filling it would first copy it
        pool._idle.append(block)


def _fresh_block(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    _advise(block, _MADV_HUGEPAGE)
    return block


def _advise(block: mmap.mmap, advice: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            block.madvise(advice)
