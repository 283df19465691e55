"""Arrays beside pages that no process may touch, so that a kernel which oversteps one crashes."""

import ctypes
import math
import mmap
import types

import numpy as np

_NO_ACCESS = 0


def fenced(rng, shape, dtype=np.uint8):
    """Full of noise, and flush with the fence before it or with the one after it."""
    size, page = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    end = page + -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, end + page), np.uint8)
    for fence in (0, end):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), _NO_ACCESS) == 0
    array = memory[page : page + size] if rng.integers(2) else memory[end - size : end]
    array[:] = np.frombuffer(rng.bytes(size), np.uint8)
    return array.view(dtype).reshape(shape)


def fenced_copy(rng, array):
    copy = fenced(rng, array.shape, array.dtype)
    copy[...] = array
    copy.flags.writeable = array.flags.writeable  # or a kernel would be compiled again
    return copy


def fence_arrays(monkeypatch, rng, *modules):
    """Fences what these modules get from np.empty and np.zeros, once their kernels are compiled."""

    def zeros(*kind):
        return fenced_copy(rng, np.zeros(*kind))

    makers = {"empty": lambda *kind: fenced(rng, *kind), "zeros": zeros}
    numpy = types.SimpleNamespace(**vars(np) | makers)
    for module in modules:
        monkeypatch.setattr(module, "np", numpy)
