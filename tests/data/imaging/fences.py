"""Arrays beside pages that no process may touch, so that a kernel which oversteps one crashes."""

import ctypes
import math
import mmap
import types

import numpy as np

_NO_ACCESS, _PAGE = 0, mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_NOISE = np.frombuffer(np.random.default_rng(0).bytes(1 << 20), np.uint8)


def _fenced_bytes(rng, size):
    """Flush with the fence before them or with the one after them."""
    end = _PAGE + -(-size // _PAGE) * _PAGE
    memory = np.frombuffer(mmap.mmap(-1, end + _PAGE, mmap.MAP_PRIVATE), np.uint8)
    address = memory.ctypes.data
    assert _protect(address, _PAGE, _NO_ACCESS) == _protect(address + end, _PAGE, _NO_ACCESS) == 0
    return memory[_PAGE : _PAGE + size] if rng.random() < 0.5 else memory[end - size : end]


def fenced(rng, shape, dtype=np.uint8):
    """Full of noise."""
    size = int(math.prod(shape) if np.iterable(shape) else shape) * np.dtype(dtype).itemsize
    array, spare = _fenced_bytes(rng, size), len(_NOISE) - size
    if spare > 0:  # copying is quicker than drawing
        array[:] = _NOISE[int(rng.random() * spare) :][:size]
    else:
        array[:] = np.frombuffer(rng.bytes(size), np.uint8)
    return array.view(dtype).reshape(shape)


def fenced_copy(rng, array):
    copy = _fenced_bytes(rng, array.nbytes).view(array.dtype).reshape(array.shape)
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
