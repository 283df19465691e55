"""Pillow's switches are globals, which the user's code in the same process may rely on."""

import contextlib
import threading
from collections.abc import Iterator
from types import ModuleType

_lock = threading.RLock()


@contextlib.contextmanager
def pillow_setting(module: ModuleType, name: str, value: bool) -> Iterator[None]:
    with _lock:
        before = getattr(module, name)
        setattr(module, name, value)
        try:
            yield
        finally:
            setattr(module, name, before)
