"""Compiles kernels with numba, keeping the machine code between runs where that is possible.

Modules with kernels are imported where they are first used, so that a gateway or a trainer never
pays for importing numba.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    # Python's check for division by zero would keep loops from being vectorised.
    try:
        return cast(F, numba.njit(cache=True, error_model="numpy")(function))
    except RuntimeError:  # neither the package's folder nor the home folder can be written
        return cast(F, numba.njit(error_model="numpy")(function))
