"""Everything that a loader has open. It is made at first use, and never pickled or inherited."""

import atexit
import contextlib
import dataclasses
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable

from batchwell._batches import Finisher
from batchwell._connection import Connection
from batchwell._feed import Feed
from batchwell.wire.messages import Request

_CLOSING_SECONDS = 2.0  # a thread may be stuck in a look-up, which nothing can end
_open: set["Session"] = set()


class Session:
    def __init__(self, connection: Connection, prefetch: int) -> None:
        self.connection = connection
        self._prefetch = prefetch
        # A dropped feed stays until its thread has ended, so that `close` waits for it too.
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self._spare: Feed | None = None
        _open.add(self)

    @property
    def is_inherited(self) -> bool:
        return self.connection.pid != os.getpid()

    def feed(self, request: Request, finisher: Finisher) -> Feed:
        """A feed at the request's epoch and position. It is the last pass's, if that fits."""
        spare, self._spare = self._spare, None
        if spare:
            epoch, position = spare.following
            going_on = dataclasses.replace(spare.request, epoch=epoch, position=position)
            if (going_on, spare.finisher) == (request, finisher):
                return spare
            self.drop(spare)
        feed = Feed(self.connection, request, self._prefetch, finisher)
        self._feeds.add(feed)
        return feed

    def keep(self, feed: Feed) -> None:
        if self._spare:
            self.drop(self._spare)
        self._spare = feed

    def drop(self, feed: Feed) -> None:
        if not self.is_inherited:
            feed.empty()  # on this thread, since a batch may hold the trainer's tensors
            self.do_aside(feed.close)

    def do_aside(self, work: Callable[[], None]) -> None:
        """For what a finalizer needs done. It may run on any thread, so it must take no lock."""
        if not (self.is_inherited or sys.is_finalizing()):
            with contextlib.suppress(RuntimeError):  # Python is ending
                threading.Thread(target=work, name="batchwell-closing", daemon=True).start()

    def close(self) -> None:
        if self.is_inherited:
            return
        feeds = list(self._feeds)
        for feed in feeds:
            feed.close()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for feed in feeds:
            feed.join(deadline)
        self.connection.close()
        _open.discard(self)


@atexit.register
def _close_all() -> None:
    """Also those that a thread is still closing, for which Python would not wait."""
    for session in list(_open):
        session.close()
