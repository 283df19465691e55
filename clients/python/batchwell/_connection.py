"""A loader's way to its gateways: which one to try next, how long to wait, and when to move."""

import contextlib
import dataclasses
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from batchwell._gateways import Directory, Gateway
from batchwell._seating import Seat, preferences, seat_of
from batchwell._transport import connect
from batchwell._transport.base import Call, RemoteTransport, Transport
from batchwell.wire.errors import (
    Changed,
    Error,
    InvalidInput,
    NotAGateway,
    NotFound,
    Timeout,
    Unavailable,
)
from batchwell.wire.messages import Description, Report, Request

log = logging.getLogger("batchwell")

T = TypeVar("T")

SILENCE_SECONDS = 5.0  # a live gateway sends a frame every second
WARN_AFTER_SECONDS = 5.0
STRANGER_SECONDS = 5.0  # for which other servers may answer a loader that has yet to meet a gateway
LOOK_SECONDS = 10.0  # to twice that, between two looks for a better gateway
SEARCH_SECONDS = 15.0  # for which a checkpoint's version may be with a gateway that is away
LACKS = (Changed, NotFound)  # how a gateway says that it does not have a request's version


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
        self.is_remote = "://" in addresses[0]
        self.pid = os.getpid()
        self.trainer = os.urandom(8).hex()  # lets a gateway tell which streams are one trainer's
        self.closed = threading.Event()
        self._transports = {each: connect(each, pipeline, token, workers) for each in addresses}
        self._directory = Directory(addresses)
        self._look_up()
        self._lock = threading.RLock()
        self._seat: Seat | None = None
        self._streamed: Request | None = None
        self.gateway = self._known[0]  # for the next stream
        # In this round. Not the errors themselves, whose tracebacks would keep batches alive.
        self._passed_over: dict[Gateway, type[Error]] = {}
        self._failed_at: dict[Gateway, float] = {}
        self._failures = 0
        self._has_succeeded = self.has_waited = False  # since the last look

    @property
    def patience(self) -> float:
        """The silence after which a call counts as cut. It grows, for the sake of slow links."""
        rounds = self._failures // len(self._known)
        return min(SILENCE_SECONDS, max(2.0, self.timeout / 4)) * min(1 + rounds / 2, 4)

    @property
    def gateway_count(self) -> int:
        return len(self._known)

    def describe(self, request: Request) -> Description:
        return self._ask(request, lambda transport, patience: transport.describe(request, patience))

    def column_page(self, request: Request) -> bytes:
        """The gateway may take long to gather a column, and says nothing meanwhile."""
        return self._ask(request, lambda transport, _: transport.column(request, self.timeout))

    def _ask(self, request: Request, call: Callable[[Transport, float], T]) -> T:
        started, warned, strangers_since = time.monotonic(), False, None
        lack: Error | None = None
        while True:
            left = started + self.timeout - time.monotonic()
            # All ranks ask the same gateway for their version, in case the gateways differ.
            gateway = self.gateway if request.output_fingerprint else self._first_of(self._known)
            try:
                answer = call(self._transport(gateway), min(self.patience, max(left, 1.0)))
            except (Unavailable, *LACKS) as error:
                waited = time.monotonic() - started
                if isinstance(error, LACKS):
                    if not request.version:
                        raise
                    lack = error
                patience = self.timeout if request.output_fingerprint else SEARCH_SECONDS
                if lack and waited >= min(patience, self.timeout):
                    raise lack from None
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
                time.sleep(min(self.failed(gateway, error), self.timeout - waited))
            else:
                self.succeeded()
                return answer

    def gateway_for(self, request: Request) -> Gateway:
        """Where this stream is to be opened."""
        seat = seat_of(request, self.trainer)
        with self._lock:
            if not self._streamed and self._directory.may_be_several:
                threading.Thread(target=self._watch, name="batchwell-spread", daemon=True).start()
            self._streamed = request
            if seat != self._seat:
                self._seat = seat
                self.gateway = self._first_of(self._preferred())
            return self.gateway

    def open(self, gateway: Gateway, request: Request) -> Call:
        request = dataclasses.replace(request, trainer=self.trainer)
        return self._transport(gateway).open(request, self.patience)

    def may_be_elsewhere(self, gateway: Gateway, request: Request) -> bool:
        """Whether a stream was refused only because this gateway lacks its version.

        Other refusals, as of changed files or mixed ranks, must not be escaped by moving on.
        """
        return self._directory.may_be_several and not self._serves(gateway, request)

    def status(self) -> Any:
        return self._transport(self.gateway).status(self.patience)

    def report(self, report: Report) -> None:
        self._transport(self.gateway).report(report)

    def failed(self, gateway: Gateway, error: Error) -> float:
        """Moves on to the next gateway, and returns the pause to take before trying it.

        Raises `error` once every gateway has said that it lacks the version.
        """
        with self._lock:
            self._passed_over[gateway], self._failed_at[gateway] = type(error), time.monotonic()
            is_round_over = self._passed_over.keys() >= set(self._known)
        # After a pause, every known address may have gone, and each would take its time to fail.
        if is_round_over or time.monotonic() - self._looked_at > 2 * LOOK_SECONDS:
            self._look_up()
        with self._lock:
            errors = [self._passed_over.get(each) for each in self._known]
            if all(errors):
                self._passed_over.clear()
            self._failed_at = {it: self._failed_at.get(it, 0.0) for it in self._known}
            if is_round_over or gateway == self.gateway or self.gateway not in self._known:
                # A new round must not begin with those that have only just failed.
                in_turn = sorted(self._preferred(), key=lambda it: self._failed_at.get(it, 0.0))
                self.gateway = self._first_of(in_turn)
            if all(each and issubclass(each, LACKS) for each in errors):
                raise error
            self._failures += 1
        rounds = self._failures // len(self._known)
        return min(0.02 * 2.0 ** min(rounds, 6), 1.0) * _jitter.uniform(0.5, 1)

    def succeeded(self) -> None:
        with self._lock:
            self._failures, self._has_succeeded = 0, True
            # The next request may be for another version.
            passed_over = self._passed_over.items()
            self._passed_over = {it: why for it, why in passed_over if not issubclass(why, LACKS)}

    def move_to(self, gateway: Gateway) -> None:
        with self._lock:
            self._passed_over.pop(gateway, None)
            self.gateway = gateway

    def close(self) -> None:
        self.closed.set()
        for transport in self._transports.values():
            transport.close()

    def _look_up(self) -> None:
        self._known = self._directory.look_up()
        self._looked_at = time.monotonic()

    def _transport(self, gateway: Gateway) -> Transport:
        transport = self._transports[gateway.address]
        return cast(RemoteTransport, transport).at(gateway.ip) if gateway.ip else transport

    def _preferred(self) -> tuple[Gateway, ...]:
        return preferences(self._seat, self._known) if self._seat else self._known

    def _first_of(self, gateways: Sequence[Gateway]) -> Gateway:
        return next((each for each in gateways if each not in self._passed_over), gateways[0])

    def _serves(self, gateway: Gateway, request: Request) -> bool:
        with contextlib.suppress(Error):
            return bool(self._transport(gateway).describe(request, self.patience))
        return False

    def _is_fit(self, gateway: Gateway, request: Request) -> bool:
        """Whether it has the request's version, a broker that works, and workers."""
        with contextlib.suppress(Error):
            if self._serves(gateway, request):
                status = self._transport(gateway).status(self.patience)
                has_workers = any(request.pipeline in each["serves"] for each in status["workers"])
                return has_workers and not status["broker"]["problem"]
        return False

    def _watch(self) -> None:
        """Each rank looks at times of its own, so that those that have to move do so in turn."""
        while not self.closed.wait(LOOK_SECONDS * _jitter.uniform(1, 2)):
            is_read, is_stuck = self._has_succeeded, self.has_waited and not self._has_succeeded
            self._has_succeeded = self.has_waited = False
            if not (self._streamed and (is_read or is_stuck)):
                continue
            before = self._known
            self._look_up()
            try:
                if self._known == before or is_stuck:  # else a name's answers may be in flux
                    self._move_if_better(self._streamed, is_stuck)
            except Exception as error:  # as when the loader is closed meanwhile
                log.debug("the look for a better gateway failed: %r", error)

    def _move_if_better(self, request: Request, is_stuck: bool) -> None:
        order, current = self._preferred(), self.gateway
        if order == (current,):
            return
        if current in order and not (is_stuck and not self._is_fit(current, request)):
            order = order[: order.index(current)]
        better = [gateway for gateway in order if gateway != current]
        # Two at most, since thousands of ranks do this.
        for gateway in (*better[:1], *_jitter.sample(better[1:], len(better) > 1)):
            if self._is_fit(gateway, request):
                self.move_to(gateway)
                log.info("moving to the gateway at %s", gateway.ip or gateway.address)
                return


# Not the global generator: a reconnect must not disturb the trainer's own random numbers.
_jitter = random.SystemRandom()
