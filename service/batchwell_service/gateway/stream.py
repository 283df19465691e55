"""One trainer's stream: its batches as frames, in order."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from batchwell.wire.errors import Error, Unavailable, error_from_code
from batchwell.wire.frames import Buffer, Kind, control_frame
from batchwell.wire.messages import Request, StepHeader
from batchwell_service.broker.base import Pending
from batchwell_service.broker.task import Failure, Manifest
from batchwell_service.gateway.contents import ContentLedger
from batchwell_service.gateway.faults import fault_of
from batchwell_service.gateway.lookahead import Lookahead, Window
from batchwell_service.gateway.reader import FrameReader
from batchwell_service.gateway.requests import Resolved
from batchwell_service.gateway.tickets import POLL_SECONDS, Ticket, Tickets
from batchwell_service.gateway.trainers import Trainer
from batchwell_service.gateway.verdict import Verdict

log = logging.getLogger("batchwell")

_SIGNS_A_SECOND = 50  # of all streams together, or thousands would fill the gateway's core
_LONGEST_QUIET = 30
_BEING_MADE = "a worker is still making it; if batches take this long, raise timeout"
_QUEUED = "it is queued and all workers are busy; add workers or raise timeout"


@dataclass(eq=False)
class Stream:
    request: Request
    resolved: Resolved
    window: Window
    lookahead: Lookahead
    tickets: Tickets
    ledger: ContentLedger
    trainer: Trainer
    open_streams: set["Stream"]
    sent: StepHeader | None = None
    blocked_since: float | None = None  # set while the trainer has yet to take a frame
    ended: str | None = None

    def __post_init__(self) -> None:
        self._reader, self._quiet = FrameReader(self.tickets.broker), 0

    @property
    def _pause(self) -> float:
        """Between two signs of life. It is never longer than the client has been told."""
        return max(self._quiet, POLL_SECONDS)

    def _announce_quiet(self) -> int:
        if self.request.bears_quiet:
            self._quiet = min(len(self.open_streams) // _SIGNS_A_SECOND, _LONGEST_QUIET)
        return self._quiet

    def _waiting(self, reason: str, is_stuck: bool = False) -> bytes:
        """A client that hears `stuck` tries other gateways too, which a crowd must not."""
        is_stuck = is_stuck and len(self.open_streams) < _SIGNS_A_SECOND
        quiet = self._announce_quiet()
        return control_frame(Kind.WAITING, reason=reason, quiet=quiet, stuck=is_stuck)

    def close(self, reason: str | None = None) -> None:
        """Frees all that the stream holds. A client that is still there opens another."""
        if not self.ended:
            self.ended = reason or "the stream was closed"
            self.trainer.stream_closed(by_gateway=bool(reason))
        self.open_streams.discard(self)
        self._reader.drop()
        self.lookahead.close(self.window)

    async def frames(self) -> AsyncGenerator[Buffer, None]:
        """Never raises: a failure is the last frame."""
        try:
            await self.lookahead.take_over(self.window)
            limit = self.request.limit
            for _ in range(limit) if limit else itertools.count():
                async with contextlib.aclosing(self._next_batch()) as frames:
                    async for frame in frames:
                        self.blocked_since = time.monotonic()
                        yield frame
                        self.blocked_since = None
                        self._check_open()
            self._reader.drop()
            # The client opens its next stream before it closes this one, so no work is lost.
            self.blocked_since = time.monotonic()
            self.lookahead.sate(self.window)
            while True:
                await self._fill()
                await asyncio.sleep(self._pause)
        except Error as error:
            failure = error
            if isinstance(error, Unavailable) and not self.ended:
                self.trainer.note_fault(Verdict("fault", str(error)))
        except Exception as error:
            log.exception("a stream failed")
            failure = Error(f"the gateway failed: {error!r}; see its log")
        finally:
            self.close()
        yield control_frame(Kind.ERROR, code=failure.code, message=str(failure))

    def status(self) -> dict[str, Any]:
        return {
            "pipeline": self.request.pipeline,
            "trainer": self.trainer.number,
            "rank": self.request.rank,
            "world_size": self.request.world_size,
            "batch_size": self.request.batch_size,
            "epoch": self.sent.epoch if self.sent else self.request.epoch,
            "position": self.sent.end if self.sent else self.request.position,
            "batches_ahead": len(self.window.held),
        }

    async def _next_batch(self) -> AsyncGenerator[Buffer, None]:
        while not await self._fill():
            yield self._waiting("the gateway is putting the epoch in order")
        planned, ticket = self.window.held[0]
        while isinstance(ticket.state, Pending):
            self.lookahead.widen(self.window)
            await self._fill()
            if not await self._wait(ticket):
                self.tickets.hurry_the_late(held for _, held in self.window.held)
                yield self._waiting_for(ticket)
        manifest = ticket.state
        if isinstance(manifest, Failure):
            raise error_from_code(manifest.code, manifest.message)
        self.ledger.check(self.resolved.variant, manifest)
        self.lookahead.note_size(self.window, manifest)
        await self._fill()

        (step, task), fetching, sent = planned, 0.0, 0
        place = (step.epoch, step.number, step.start, step.end, step.last)
        header = StepHeader(*place, task.tag, manifest.frames, self._announce_quiet())
        yield control_frame(Kind.STEP, **header._asdict())
        while sent < manifest.frames:
            started = time.monotonic()
            frames = await self._read(ticket, manifest, sent)
            fetching, sent = fetching + time.monotonic() - started, sent + len(frames)
            while frames:
                yield frames.pop(0)
        self.sent = header
        self.trainer.count_sent(header, len(task.rows), manifest, fetching)
        self.lookahead.advance(self.window)

    async def _read(self, ticket: Ticket, manifest: Manifest, first: int) -> list[Buffer]:
        frames = await self._reader.read(ticket.task, manifest, first)
        self._check_open()
        if not frames:
            self.tickets.report_lost(ticket, manifest)
            raise Unavailable("the broker lost a batch; if this lasts, check Redis's maxmemory")
        if first + len(frames) < manifest.frames:
            self._reader.begin(ticket.task, manifest, first + len(frames))
        elif len(self.window.held) > 1:
            following = self.window.held[1][1]
            if isinstance(following.state, Manifest):
                self._reader.begin(following.task, following.state, 0)
        return frames

    async def _fill(self) -> bool:
        await self.lookahead.fill(self.window)
        self._check_open()
        return bool(self.window.held)

    async def _wait(self, ticket: Ticket) -> bool:
        started = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._pause):
                await ticket.settled.wait()
        last = self.window.held[-1][1] if self.window.held else ticket
        is_overtaken = last is not ticket and last.settled.is_set()
        self.trainer.count_starving(
            time.monotonic() - started, self.window.is_cramped, is_overtaken
        )
        return ticket.settled.is_set()

    def _waiting_for(self, ticket: Ticket) -> bytes:
        if fault := fault_of(ticket, self.tickets, self.resolved.pipeline, self.resolved.variant):
            self.trainer.note_fault(fault)
            return self._waiting(fault.reason, not self.tickets.broker.has_process_for(ticket.task))
        if ticket.state is Pending.RUNNING:
            return self._waiting(_BEING_MADE)
        return self._waiting(_QUEUED)

    def _check_open(self) -> None:
        if self.ended:
            raise Unavailable(self.ended)
