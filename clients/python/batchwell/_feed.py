"""Prefetches batches on a thread, and opens the stream again whenever it breaks."""

import collections
import dataclasses
import threading
import time
from typing import Any, NamedTuple

from batchwell._batches import Finisher
from batchwell._buffers import BufferPool
from batchwell._connection import LACKS, Connection, log
from batchwell._transport.base import Call
from batchwell.wire.batch import Envelope
from batchwell.wire.decode import decode_batch
from batchwell.wire.errors import Error, Timeout, Unavailable, WireError
from batchwell.wire.messages import Report, Request, StepHeader
from batchwell.wire.stream import read_steps

# After a pause this long the stream is closed, so that it holds nothing in the service.
PARK_SECONDS = 15.0
_TICK_SECONDS = 0.25
_JUST_NOW_SECONDS = 1.0
_WARN_AFTER_SECONDS = 30.0
_LEAST_LIMIT, _SECONDS_A_CALL, _FRAMES_OF_A_LARGE_BATCH = 8, 3.0, 4


class Delivery(NamedTuple):
    header: StepHeader
    envelope: Envelope
    batch: Any
    cpu_seconds: float = 0.0  # what receiving and decoding it cost


class Feed:
    """The batches from `request`'s epoch and position on, each once and in order."""

    def __init__(
        self,
        connection: Connection,
        request: Request,
        prefetch: int,
        finisher: Finisher,
    ) -> None:
        self.request = request
        self.following = (request.epoch, request.position)  # where take() goes on
        self.connection = connection
        self._prefetch, self.finisher = prefetch, finisher
        self._fetched_to = self.following
        self._buffers = BufferPool()
        self._changed = threading.Condition()
        self._ready: collections.deque[Delivery] = collections.deque()
        self._takers = 0
        self._failure: BaseException | None = None
        self._call: Call | None = None
        self._gateway = connection.gateway  # of the last call
        self._has_delivered = False  # since the stream was last opened again
        self._heard_at = 0.0
        self._limit = _LEAST_LIMIT
        self._frames_heard = self._quiet = 0
        self._cpu_seconds = 0.0
        self._reason: str | None = None
        self._thread = threading.Thread(target=self._run, name="batchwell-prefetch", daemon=True)
        self._thread.start()

    def take(self) -> Delivery:
        with self._changed:
            self._takers += 1
            self._changed.notify_all()
            try:
                self._await_delivery()
            finally:
                self._takers -= 1
            delivery = self._ready.popleft()
            self.following = delivery.header.following
            return delivery

    def put_back(self, delivery: Delivery) -> None:
        with self._changed:
            self._ready.appendleft(delivery)
            self.following = (delivery.header.epoch, delivery.header.start)

    def report(self, report: Report) -> None:
        if call := self._call:
            call.report(report)
        elif self._reason:  # it is kept for the gateway that takes the next stream
            raise Unavailable(self._reason)
        elif not self._failure:
            self.connection.report(report)

    def close(self) -> None:
        with self._changed:
            self._failure = Error("the loader was closed during this pass; iterate it again")
            self._ready.clear()
            self._changed.notify_all()
        self._abort_call()

    def join(self, deadline: float) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(max(0.0, deadline - time.monotonic()))

    def _await_delivery(self) -> None:
        # Time is counted in ticks, so that a suspended trainer doesn't wake to a timeout.
        waited = silent = 0.0
        heard, warned, timeout = self._frames_heard, False, self.connection.timeout
        while not self._ready:
            if self._failure:
                raise self._failure
            reason = self._reason or "the gateway has not finished sending it"
            if waited >= timeout:
                raise Timeout(f"no batch of {self.request.pipeline!r} in {timeout:g} s: {reason}")
            if waited > _WARN_AFTER_SECONDS and not warned:
                log.warning("Batchwell waits up to %g s for a batch: %s", timeout, reason)
                warned = True
            if silent > self.connection.patience + self._quiet:
                self._abort_call()
                silent = 0.0
            before = time.monotonic()
            self._changed.wait(min(_TICK_SECONDS, timeout - waited))
            tick = min(time.monotonic() - before, 4 * _TICK_SECONDS)
            waited += tick
            silent = silent + tick if heard == self._frames_heard else 0.0
            heard = self._frames_heard

    def _abort_call(self) -> None:
        if call := self._call:
            call.abort()

    def _run(self) -> None:
        try:
            while self._await_room(None):
                try:
                    self._stream()
                except (Unavailable, *LACKS) as error:
                    if not self._failure:
                        self._recover(error)
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()

    def _recover(self, error: Error) -> None:
        is_lack = isinstance(error, LACKS)
        if is_lack and not self.connection.may_be_elsewhere(self._gateway, self.request):
            raise error
        log.info("opening the stream again: %s", error)
        self._reason = str(error)
        was_well = self._has_delivered and time.monotonic() - self._heard_at < _JUST_NOW_SECONDS
        if was_well and not is_lack:  # one broken connection is no reason to leave a gateway
            return
        pause = self.connection.failed(self._gateway, error)
        with self._changed:
            self._changed.wait_for(lambda: self._failure, pause)

    def _await_room(self, seconds: float | None) -> bool:
        with self._changed:
            woken = self._changed.wait_for(
                lambda: self._failure or len(self._ready) < self._prefetch + self._takers, seconds
            )
            return bool(woken) and not self._failure

    def _stream(self) -> None:
        """Receives until the trainer has paused for long."""
        calls: list[tuple[Call, object]] = []
        self._has_delivered, self._quiet = False, 0
        try:
            while self._receive_one_call(calls):
                pass
        finally:
            self._call = None
            for call, _ in calls:
                call.abort()

    def _receive_one_call(self, calls: list[tuple[Call, object]]) -> bool:
        epoch, position = self._fetched_to
        limit, started = self._limit, time.monotonic()
        request = dataclasses.replace(self.request, epoch=epoch, position=position, limit=limit)
        self._gateway = self.connection.gateway_for(request)
        self._call = call = self.connection.open(self._gateway, request)
        self._frames_heard += 1
        frames = call.frames()
        calls.append((call, frames))  # dropping the frames would close the call
        if self._failure:
            return False
        for count, (header, payloads) in enumerate(read_steps(frames, self._heard), 1):
            self._check_order(header)
            envelope = decode_batch(
                payloads,
                header.frames,
                self.finisher.normalizes_while_decoding,
                self._buffers.allocate,
            )
            if len(calls) > 1:  # this call has taken over the last one's look-ahead
                calls.pop(0)[0].abort()
            self._deliver(Delivery(header, envelope, self.finisher(envelope), self._cpu_lap()))
            del envelope  # or its buffers could not be reused for the next batch
            if not self._await_room(PARK_SECONDS):
                return False
            if count == limit:
                self._limit = _next_limit(limit, time.monotonic() - started, header.frames)
                break
            if self.connection.gateway != self._gateway:
                break
        return True

    def _cpu_lap(self) -> float:
        before, self._cpu_seconds = self._cpu_seconds, time.thread_time()
        return self._cpu_seconds - before

    def _deliver(self, delivery: Delivery) -> None:
        self.connection.succeeded()
        self._has_delivered = True
        if self.request.is_first:
            self.request = dataclasses.replace(self.request, is_first=False)
        self._fetched_to, self._reason = delivery.header.following, None
        with self._changed:
            if not self._failure:
                self._ready.append(delivery)
            self._changed.notify_all()

    def _heard(self, reason: str | None, quiet: int) -> None:
        self._quiet = quiet
        self._frames_heard, self._heard_at = self._frames_heard + 1, time.monotonic()
        self._reason = reason or self._reason
        if reason:
            self.connection.has_waited = True
            if self.connection.gateway != self._gateway:
                raise Unavailable(reason)

    def _check_order(self, header: StepHeader) -> None:
        epoch, position = self._fetched_to
        # With drop_last, what follows a position may be less than a step.
        skipped_remainder = position > 0 and (header.epoch, header.start) == (epoch + 1, 0)
        is_first = self._fetched_to == (self.request.epoch, self.request.position)
        if (header.epoch, header.start) != (epoch, position) and not (
            is_first and skipped_remainder
        ):
            raise WireError(f"step {header.step} of epoch {header.epoch} came out of order")


def _next_limit(limit: int, seconds: float, frames: int) -> int:
    """How many batches to ask for in one call, or 0 for all.

    The buffers on the way hold few large batches, but thousands of small ones. Workers would
    make them all for a trainer that has paused, and jobs would drift too far apart to share.
    """
    if frames >= _FRAMES_OF_A_LARGE_BATCH:
        return 0
    return max(_LEAST_LIMIT, int(limit * min(_SECONDS_A_CALL / seconds, 8)))
