"""Opens a TCP connection to a host whose addresses may not all answer."""

import contextlib
import errno
import os
import selectors
import socket
import threading
import time
from typing import Any

_HEAD_START_SECONDS = 0.25  # of each address over the next, as RFC 8305 advises
_UNDER_WAY = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)


def dial(host: str | None, port: int, patience: float, aborted: threading.Event) -> socket.socket:
    """The first address that answers wins. Raises OSError if none does, or once `aborted`."""
    untried = list(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    deadline, failure = time.monotonic() + patience, OSError("it has no address")
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as attempts:
        while untried or selector.get_map():
            if aborted.is_set() or time.monotonic() > deadline:
                raise TimeoutError("timed out")
            try:
                if untried:
                    link = _begin(untried.pop(0), attempts)
                    selector.register(link, selectors.EVENT_WRITE, link)
                for key, _ in selector.select(_HEAD_START_SECONDS):
                    selector.unregister(link := key.data)
                    _check(link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
                    return socket.socket(fileno=link.detach())
            except OSError as error:
                failure = error
    raise failure


def _begin(found: tuple[Any, ...], attempts: contextlib.ExitStack) -> socket.socket:
    family, kind, protocol, _, address = found
    link = attempts.enter_context(socket.socket(family, kind, protocol))
    link.setblocking(False)
    _check(link.connect_ex(address))
    return link


def _check(code: int) -> None:
    if code not in _UNDER_WAY:
        raise OSError(code, os.strerror(code))
