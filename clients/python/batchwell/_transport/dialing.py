"""Opens a TCP connection to a host whose addresses may not all answer."""

import contextlib
import errno
import os
import selectors
import socket
import threading
import time
from typing import Any

NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # a trainer may have made SIGPIPE fatal
_HEAD_START_SECONDS = 0.25  # of each address over the next, as RFC 8305 advises
_UNDER_WAY = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)


def dial(
    host: str | None, port: int, greeting: bytes, patience: float, aborted: threading.Event
) -> socket.socket:
    """The first address that answers `greeting` wins, with its answer unread.

    Connecting proves little: the kernel accepts for a frozen server, and a proxy for a dead one.
    Raises OSError if none answers, or once `aborted`.
    """
    untried, next_start = list(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)), 0.0
    deadline, failure = time.monotonic() + patience, OSError("it has no address")
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as attempts:
        while untried or selector.get_map():
            if aborted.is_set() or (now := time.monotonic()) > deadline:
                raise TimeoutError("timed out")
            try:
                if untried and now >= next_start:
                    link, next_start = _begin(untried.pop(0), attempts), now + _HEAD_START_SECONDS
                    selector.register(link, selectors.EVENT_WRITE, link)
                for key, _ in selector.select(_HEAD_START_SECONDS):
                    selector.unregister(link := key.data)
                    _check(link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
                    if key.events == selectors.EVENT_WRITE:
                        link.sendall(greeting, NO_SIGNAL)
                        selector.register(link, selectors.EVENT_READ, link)
                    elif link.recv(1, socket.MSG_PEEK):
                        return socket.socket(fileno=link.detach())
                    else:
                        raise ConnectionError("the connection was closed")
            except OSError as error:
                failure, next_start = error, 0.0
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
