"""A loader's way to its gateways: which one to try next, and how long to wait."""

import dataclasses
import logging
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from batchwell._transport import connect
from batchwell._transport.base import Call, Transport
from batchwell.wire.errors import InvalidInput, NotAGateway, Timeout, Unavailable
from batchwell.wire.messages import Description, Report, Request

log = logging.getLogger("batchwell")

T = TypeVar("T")

SILENCE_SECONDS = 5.0  # a live gateway sends a frame every second
WARN_AFTER_SECONDS = 5.0
STRANGER_SECONDS = 5.0  # for which other servers may answer a loader that has yet to meet a gateway


class Connection:
    def __init__(
        self,
        addresses: list[str],
        pipeline: str,
        token: str | None,
        workers: int | None,
        timeout: float,
    ) -> None:
        self.timeout = timeout
        self.pid = os.getpid()
        self.trainer = os.urandom(8).hex()  # lets a gateway tell which streams are one trainer's
        self.is_starting = True  # until a batch has come
        self.closed = threading.Event()
        self._transports = [connect(address, pipeline, token, workers) for address in addresses]
        self._current = 0
        self._failures = 0

    @property
    def patience(self) -> float:
        """The silence after which a call counts as cut. It grows, for the sake of slow links."""
        rounds = self._failures // len(self._transports)
        return min(SILENCE_SECONDS, max(2.0, self.timeout / 4)) * min(1 + rounds / 2, 4)

    def describe(self, request: Request) -> Description:
        return self._ask(request, lambda transport, patience: transport.describe(request, patience))

    def column_page(self, request: Request) -> bytes:
        """The gateway may take long to gather a column, and says nothing meanwhile."""
        return self._ask(request, lambda transport, _: transport.column(request, self.timeout))

    def _ask(self, request: Request, call: Callable[[Transport, float], T]) -> T:
        started, warned, strangers_since = time.monotonic(), False, None
        while True:
            left = started + self.timeout - time.monotonic()
            try:
                patience = min(self.patience, max(left, 1.0))
                answer = call(self._transports[self._current], patience)
            except Unavailable as error:
                waited = time.monotonic() - started
                if not isinstance(error, NotAGateway) or request.output_fingerprint:
                    strangers_since = None
                elif strangers_since is None:
                    strangers_since = waited
                elif waited - strangers_since >= STRANGER_SECONDS:
                    raise InvalidInput(str(error)) from None
                if waited >= self.timeout:
                    raise Timeout(f"gave up after {self.timeout:g} s: {error}") from None
                if waited > WARN_AFTER_SECONDS and not warned:
                    log.warning("Batchwell waits up to %g s: %s", self.timeout, error)
                    warned = True
                time.sleep(min(self.failed(), self.timeout - waited))
            else:
                self.succeeded()
                return answer

    def open(self, request: Request) -> Call:
        request = dataclasses.replace(request, trainer=self.trainer, is_first=self.is_starting)
        return self._transports[self._current].open(request, self.patience)

    def status(self) -> Any:
        return self._transports[self._current].status(self.patience)

    def report(self, report: Report) -> None:
        self._transports[self._current].report(report)

    def failed(self) -> float:
        """Moves on to the next gateway, and returns the pause to take before trying it."""
        self._current = (self._current + 1) % len(self._transports)
        self._failures += 1
        rounds = self._failures // len(self._transports)
        return min(0.02 * 2.0 ** min(rounds, 6), 1.0) * _jitter.uniform(0.5, 1)

    def succeeded(self) -> None:
        self._failures = 0

    def close(self) -> None:
        self.closed.set()
        for transport in self._transports:
            transport.close()


# Not the global generator: a reconnect must not disturb the trainer's own random numbers.
_jitter = random.SystemRandom()
