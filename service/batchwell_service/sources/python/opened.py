"""Notes which data files the user's code opens."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from batchwell_service.usercode.modules import is_installed

_NO_DATA = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib", "/usr/share/")
_MOST_NOTED = 10_000


@dataclass
class Opened:
    """Absolute paths, in the order of their first opening."""

    read: dict[str, None] = field(default_factory=dict)
    written: dict[str, None] = field(default_factory=dict)


_listeners: list[Opened] = []


@contextlib.contextmanager
def noting_opens() -> Iterator[Opened]:
    """Sees what Python opens, and not what a compiled library opens by itself."""
    _listen()
    _listeners.append(opened := Opened())
    try:
        yield opened
    finally:
        _listeners.pop()


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _listeners or isinstance(arguments[0], int):
        return
    path, opened = os.path.abspath(os.fsdecode(arguments[0])), _listeners[-1]
    if path.startswith(_NO_DATA) or path.endswith(".py") or ".pyc" in path or is_installed(path):
        return
    noted = opened.written if arguments[2] & (os.O_CREAT | os.O_WRONLY) else opened.read
    if len(noted) < _MOST_NOTED:
        noted[path] = None
