"""Times how long a trainer waits for its batches, for itself and for its gateway."""

import contextlib
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from batchwell._connection import Connection, log
from batchwell._feed import Delivery, Feed
from batchwell.wire.messages import REPORT_SECONDS, Report, StepHeader

_SUSPENDED_SECONDS = 1.0  # a thread that wakes this late was stopped with its process


class _Totals(NamedTuple):
    seconds: float = 0.0
    wait_seconds: float = 0.0
    receive_seconds: float = 0.0
    batches: int = 0
    samples: int = 0

    def since(self, earlier: "_Totals") -> "_Totals":
        return _Totals._make(max(now - then, 0) for now, then in zip(self, earlier, strict=True))


class WaitClock:
    """It leaves out the wait for a first batch, which is start-up."""

    def __init__(self) -> None:
        self._origin: float | None = None
        self._is_starting = True
        self._startup_seconds = 0.0
        # (finished waits, the start of the current one): one value, since other threads read it.
        self._waits: tuple[float, float | None] = (0.0, None)
        self._receive_seconds = 0.0
        self._batches = self._samples = 0
        self._at_reset = _Totals()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        waited, started = self._waits[0], time.monotonic()
        if not self._is_starting:
            self._waits = (waited, started)
        try:
            yield
        finally:
            seconds = time.monotonic() - started
            if not self._is_starting:
                self._waits = (waited + seconds, None)
            else:
                self._startup_seconds += seconds
                self._origin = self._origin and self._origin + seconds

    def count(self, samples: int, receive_seconds: float = 0.0) -> None:
        self._origin, self._is_starting = self._origin or time.monotonic(), False
        self._batches += 1
        self._samples += samples
        self._receive_seconds += receive_seconds

    def stats(self, reset: bool) -> dict[str, Any]:
        totals = self._totals()
        period = totals.since(self._at_reset)
        if reset:
            self._at_reset = totals
        seconds = period.seconds or float("inf")
        return {
            "wait_share": min(period.wait_seconds / seconds, 1.0),
            "wait_seconds": period.wait_seconds,
            "seconds": period.seconds,
            "batches": period.batches,
            "samples": period.samples,
            "samples_per_second": period.samples / seconds,
            "first_batch_seconds": self._startup_seconds,
        }

    def _totals(self) -> _Totals:
        (waited, waiting_since), now = self._waits, time.monotonic()
        if self._origin is None:
            return _Totals()
        waited += now - (waiting_since or now)
        seconds = now - self._origin
        return _Totals(seconds, waited, self._receive_seconds, self._batches, self._samples)


class Stopwatch(WaitClock):
    """Each connection has a start-up, and its gateway gets reports."""

    def __init__(self) -> None:
        super().__init__()
        self._trainer = ""
        self._last: StepHeader | None = None
        self._feed: weakref.ref[Feed] | None = None

    def take(self, feed: Feed) -> Delivery:
        self._feed = weakref.ref(feed)
        if is_first := feed.connection.trainer != self._trainer:
            self._is_starting, self._startup_seconds = True, 0.0
        with self.waiting():
            delivery = feed.take()
        if is_first:
            self._trainer = feed.connection.trainer
            threading.Thread(
                target=self._report_until_closed,
                args=(feed.connection, feed.request.pipeline, self._totals()),
                name="batchwell-report",
                daemon=True,
            ).start()
        if delivery.header is not self._last:  # else it had been put back
            self._last = delivery.header
            self.count(len(delivery.envelope.rows), delivery.cpu_seconds)
        return delivery

    def _report_until_closed(self, connection: Connection, pipeline: str, told: _Totals) -> None:
        """Best effort: the time of a report that fails goes into the next."""
        name, pause = f"{socket.gethostname()}:{os.getpid()}", REPORT_SECONDS / 2
        asleep_at = told
        while not connection.closed.wait(pause):
            totals = self._totals()
            slept = totals.since(asleep_at)
            if (late := slept.seconds - pause) > _SUSPENDED_SECONDS:  # that was no wait for data
                excused = min(late, slept.wait_seconds)
                told = told._replace(
                    seconds=told.seconds + excused, wait_seconds=told.wait_seconds + excused
                )
            try:
                self._send(Report(connection.trainer, pipeline, name, *totals.since(told)))
                told = totals
            except Exception as error:
                log.debug("the gateway took no report: %r", error)
            asleep_at = self._totals()
            pause = max(self._last.quiet if self._last else 0, REPORT_SECONDS)

    def _send(self, report: Report) -> None:
        if self._feed and (feed := self._feed()):
            feed.report(report)
