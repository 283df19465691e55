"""Pillow's switches are globals, which the user's code in the same process may rely on."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

_lock = threading.RLock()
_thread = threading.local()


class _AnyWhileQuiet(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return getattr(_thread, "is_quiet", False)


class _Unwanted(Warning, metaclass=_AnyWhileQuiet):
    """Stands for every warning on a quiet thread. `catch_warnings` would act on all threads."""


warnings.filterwarnings("ignore", category=_Unwanted, module=r"PIL\.")


@contextlib.contextmanager
def quiet_pillow() -> Iterator[None]:
    """Its remarks on odd files name no file, and its pixel limit is not ours."""
    before, _thread.is_quiet = getattr(_thread, "is_quiet", False), True
    try:
        yield
    finally:
        _thread.is_quiet = before


@contextlib.contextmanager
def pillow_setting(module: ModuleType, name: str, value: bool) -> Iterator[None]:
    with _lock:
        before = getattr(module, name)
        setattr(module, name, value)
        try:
            yield
        finally:
            setattr(module, name, before)
