"""Prefetches batches on a thread, and opens the stream again whenever it breaks or is silent."""

import collections
import contextlib
import dataclasses
import functools
import threading
import time
from typing import Any, NamedTuple, cast

from batchwell._batches import Finisher
from batchwell._buffers import BufferPool
from batchwell._connection import LACKS, Connection, log
from batchwell._gateways import Gateway
from batchwell._race import Attempt, Race
from batchwell.wire.batch import Envelope
from batchwell.wire.decode import decode_batch
from batchwell.wire.errors import Error, Timeout, Unavailable, WireError
from batchwell.wire.messages import Report, Request, StepHeader
from batchwell.wire.stream import read_steps

# After a pause this long the stream is closed, so that it holds nothing in the service.
PARK_SECONDS = 15.0
_TICK_SECONDS = 0.125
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
        self._limit = _LEAST_LIMIT
        self._reason: str | None = None
        self._race = Race(request.world_size, connection.gateway_count)
        self._threads: list[threading.Thread] = []
        with self._changed:
            self._start(None)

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
        if calls := [call for attempt in list(self._race.attempts) if (call := attempt.call)]:
            calls[-1].report(report)
        elif self._reason:  # it is kept for the gateway that takes the next stream
            raise Unavailable(self._reason)
        elif not self._failure:
            self.connection.report(report)

    def empty(self) -> None:
        """It takes no lock, so it is only for a feed that nobody takes from any more."""
        self._ready.clear()

    def close(self) -> None:
        with self._changed:
            self._failure = Error("the loader was closed during this pass; iterate it again")
            self._ready.clear()
            self._changed.notify_all()
            self._race.end(self._race.attempts)

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _await_delivery(self) -> None:
        # Time is counted in ticks, so that a suspended trainer doesn't wake to a timeout.
        waited, warned, timeout = 0.0, False, self.connection.timeout
        while not self._ready:
            if self._failure:
                raise self._failure
            reason = self._reason or "the gateway has not finished sending it"
            if waited >= timeout:
                raise Timeout(f"no batch of {self.request.pipeline!r} in {timeout:g} s: {reason}")
            if waited > _WARN_AFTER_SECONDS and not warned:
                log.warning("Batchwell waits up to %g s for a batch: %s", timeout, reason)
                warned = True
            before = time.monotonic()
            if self._changed.wait(min(_TICK_SECONDS, timeout - waited)) and self._ready:
                return
            tick = min(time.monotonic() - before, 4 * _TICK_SECONDS)
            waited += tick
            if self._race.tick(tick, self.connection.patience) and self.connection.is_remote:
                self._suspect(self._race.attempts[-1])

    def _suspect(self, attempt: Attempt) -> None:
        place = attempt.gateway.ip or attempt.gateway.address
        log.info("opening a second stream beside that at %s", place)
        if not attempt.is_stuck:  # which has given its own reason
            self._reason = f"the gateway at {place} is silent, or the link to it is slow"
        self._start(attempt.gateway)

    def _start(self, suspect: Gateway | None) -> None:
        self._race.attempts.append(attempt := Attempt(self.connection.gateway))
        thread = threading.Thread(
            target=self._run, args=(attempt, suspect), name="batchwell-prefetch", daemon=True
        )
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _run(self, attempt: Attempt, suspect: Gateway | None) -> None:
        try:
            if suspect:
                self.connection.failed(suspect, Unavailable("it is silent or stuck"))
            while self._await_room(attempt, None):
                try:
                    self._stream(attempt)
                except (Unavailable, *LACKS) as error:
                    if not self._is_over(attempt):
                        self._recover(attempt, error)
        except BaseException as error:
            with self._changed:
                if self._race.attempts[:1] == [attempt]:  # a mere rival's failure ends nothing
                    self._failure = self._failure or error
                elif self._race.is_newest(attempt):
                    log.info("the second stream has failed: %r", error)
                    self.connection.move_to(self._race.attempts[-2].gateway)
                self._race.drop(attempt)
                self._changed.notify_all()

    def _recover(self, attempt: Attempt, error: Error) -> None:
        is_lack = isinstance(error, LACKS)
        if is_lack and not self.connection.may_be_elsewhere(attempt.gateway, self.request):
            raise error
        with self._changed:
            if not self._race.is_newest(attempt):  # only that one tries again
                self._race.drop(attempt)
                return
        log.info("opening the stream again: %s", error)
        self._reason = str(error)
        was_well = attempt.has_delivered and time.monotonic() - attempt.heard_at < _JUST_NOW_SECONDS
        if was_well and not is_lack:  # one broken connection is no reason to leave a gateway
            return
        pause = self.connection.failed(attempt.gateway, error)
        attempt.is_listening = False
        with self._changed:
            self._changed.wait_for(lambda: self._is_over(attempt), pause)

    def _is_over(self, attempt: Attempt) -> bool:
        return bool(self._failure) or attempt not in self._race.attempts

    def _await_room(self, attempt: Attempt, seconds: float | None) -> bool:
        with self._changed:
            attempt.is_listening = self._changed.wait_for(
                lambda: self._is_over(attempt) or len(self._ready) < self._prefetch + self._takers,
                seconds,
            )
            return attempt.is_listening and not self._is_over(attempt)

    def _stream(self, attempt: Attempt) -> None:
        """Receives until the trainer has paused for long, or a rival has won."""
        calls: list[contextlib.ExitStack] = []
        attempt.has_delivered, attempt.quiet, attempt.is_stuck = False, 0, False
        try:
            while self._receive_one_call(attempt, calls):
                pass
        finally:
            attempt.call = None
            for call in calls:
                call.close()

    def _receive_one_call(self, attempt: Attempt, calls: list[contextlib.ExitStack]) -> bool:
        epoch, position = self._fetched_to
        limit, started = self._limit, time.monotonic()
        request = dataclasses.replace(self.request, epoch=epoch, position=position, limit=limit)
        attempt.gateway = self.connection.gateway_for(request)
        attempt.signs, attempt.frames = attempt.signs + 1, 0
        attempt.call = call = self.connection.open(attempt.gateway, request)
        calls.append(ending := contextlib.ExitStack())
        # Closing the frames takes the transport's locks, so it must not be left to the collector.
        frames = ending.enter_context(contextlib.closing(cast(Any, call.frames())))
        ending.callback(call.abort)
        if self._is_over(attempt):
            return False
        steps = read_steps(frames, functools.partial(self._heard, attempt))
        for count, (header, payloads) in enumerate(steps, 1):
            self._check_order(header)
            envelope = decode_batch(
                payloads,
                header.frames,
                self.finisher.normalizes_while_decoding,
                self._buffers.allocate,
            )
            if not self._win(attempt, header):
                return False
            if len(calls) > 1:  # this call has taken over the last one's look-ahead
                calls.pop(0).close()
            self._deliver(Delivery(header, envelope, self.finisher(envelope), _cpu_lap(attempt)))
            del envelope  # or its buffers could not be reused for the next batch
            if not self._await_room(attempt, PARK_SECONDS):
                return False
            if count == limit:
                self._limit = _next_limit(limit, time.monotonic() - started, header.frames)
                break
            if self.connection.gateway != attempt.gateway:
                break
        return True

    def _win(self, attempt: Attempt, header: StepHeader) -> bool:
        """One attempt gets past this with each batch, and has no rival until it listens again."""
        with self._changed:
            if self._is_over(attempt):
                return False
            self.connection.succeeded()
            if self._race.is_contested:
                self.connection.move_to(attempt.gateway)
            self._race.win(attempt)
            attempt.has_delivered = True
            if self.request.is_first:
                self.request = dataclasses.replace(self.request, is_first=False)
            self._fetched_to, self._reason = header.following, None
            return True

    def _deliver(self, delivery: Delivery) -> None:
        with self._changed:
            if not self._failure:
                self._ready.append(delivery)
            self._changed.notify_all()

    def _heard(self, attempt: Attempt, reason: str | None, quiet: int, is_stuck: bool) -> None:
        attempt.frames += reason is None
        attempt.signs, attempt.heard_at = attempt.signs + 1, time.monotonic()
        attempt.quiet, attempt.is_stuck = quiet, is_stuck
        self._race.heard(quiet)
        if reason:
            self._reason, self.connection.has_waited = reason, True
            if self.connection.gateway != attempt.gateway and self._race.is_newest(attempt):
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


def _cpu_lap(attempt: Attempt) -> float:
    before, attempt.cpu_seconds = attempt.cpu_seconds, time.thread_time()
    return attempt.cpu_seconds - before


def _next_limit(limit: int, seconds: float, frames: int) -> int:
    """How many batches to ask for in one call, or 0 for all.

    The buffers on the way hold few large batches, but thousands of small ones. Workers would
    make them all for a trainer that has paused, and jobs would drift too far apart to share.
    """
    if frames >= _FRAMES_OF_A_LARGE_BATCH:
        return 0
    return max(_LEAST_LIMIT, int(limit * min(_SECONDS_A_CALL / seconds, 8)))
