"""Sends a worker its tasks without making the trainer wait, however many indices they have."""

import contextlib
import queue
import threading
from multiprocessing.connection import Connection

from batchwell._dataset.worker import close_end

_ROOM = 4096  # bytes that every system's pipe holds


class Outbox:
    """Once the pipe could fill up, a thread takes over."""

    def __init__(self, end: Connection) -> None:
        self._end, self._largest = end, 0
        self._backlog: queue.SimpleQueue[bytes] | None = None
        self._thread: threading.Thread | None = None
        self.is_open = True

    def send(self, message: bytes, unanswered: int) -> None:
        """Call `flush` after it. `unanswered` counts this message too."""
        self._largest = max(self._largest, len(message))
        if self._backlog is None and unanswered * self._largest > _ROOM:
            self._backlog = queue.SimpleQueue()
        if self._backlog is None:
            self._write(message)
        else:
            self._backlog.put(message)

    def flush(self) -> None:
        if self._backlog is not None and self._thread is None:
            self._thread = threading.Thread(
                target=self._drain, args=(self._backlog,), name="batchwell-tasks", daemon=True
            )
            self._thread.start()

    def close(self) -> None:
        """The worker still gets all that was sent."""
        self.is_open = False
        if self._thread and self._backlog is not None:
            self._backlog.put(b"")
        else:
            close_end(self._end)

    def _drain(self, backlog: "queue.SimpleQueue[bytes]") -> None:
        while message := backlog.get():
            self._write(message)
        close_end(self._end)

    def _write(self, message: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # the worker's death is on the way
            self._end.send_bytes(message)
