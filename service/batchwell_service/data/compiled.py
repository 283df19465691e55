"""Compiles kernels with numba, keeping the machine code between runs where that is possible.

Modules with kernels are imported where they are first used, so that a gateway or a trainer never
pays for importing numba.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import xxhash
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys

F = TypeVar("F", bound=Callable[..., Any])


class _KeptCode(FunctionCache):
    """numba's own fails for good on a file that a crash cut short, and on a full disk."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Machine code needs only the runtime. numba would import its whole compiler, and scipy.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)  # type: ignore[no-untyped-call]
        except Exception:  # unpickling raises many kinds
            with contextlib.suppress(OSError):
                self.flush()  # type: ignore[no-untyped-call]
            return None

    def save_overload(self, *key_and_code: Any) -> None:
        with contextlib.suppress(Exception):  # it reads the index too
            super().save_overload(*key_and_code)  # type: ignore[no-untyped-call]


@functools.cache
def _code_digest(folder: Path) -> str:
    here = Path(__file__)
    files = [*sorted(folder.glob("*.py")), here, here.parent / "imaging/lanes.py"]
    return xxhash.xxh32_hexdigest(b"".join(file.read_bytes() for file in files))


def kernel(function: F, boundscheck: bool | None = None, nogil: bool = False) -> F:
    # numba's cache sees a change in the kernel's own file, but not in those of what it calls.
    function.__qualname__ += f"_{_code_digest(Path(function.__code__.co_filename).parent)}"
    # Python's check for division by zero would keep loops from being vectorised.
    compiled: Any = numba.njit(error_model="numpy", boundscheck=boundscheck, nogil=nogil)(function)
    with contextlib.suppress(RuntimeError):  # neither the package's folder nor home can be written
        compiled._cache = _KeptCode(function)  # type: ignore[no-untyped-call]
    return cast(F, compiled)


def checked_kernel(function: F) -> F:
    """One that raises IndexError where it would overstep an array."""
    return kernel(function, boundscheck=True)


def threaded_kernel(function: F) -> F:
    """A checked one that lets other threads run, such as a gateway's event loop."""
    return kernel(function, boundscheck=True, nogil=True)


def inner_kernel(function: F) -> F:
    """One that only kernels call, and that becomes part of their code."""
    settings: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(F, numba.njit(error_model="numpy", **settings)(function))


@inner_kernel
def address_of(array: Any) -> Any:
    """It keeps nothing alive: take it of an argument, or inside the loop that uses it."""
    return np.int64(array.ctypes.data)  # unsigned, it would not mix with other numbers
