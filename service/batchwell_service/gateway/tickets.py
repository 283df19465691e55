"""The tasks that this gateway wants, kept in step with the broker.

There is one way to recover from anything: ask for the task again.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from batchwell.wire.errors import Unavailable
from batchwell_service.broker.base import Broker, Pending, Survey
from batchwell_service.broker.outage import Outage
from batchwell_service.broker.task import Failure, Manifest, Result, Task
from batchwell_service.gateway.lateness import Lateness
from batchwell_service.gateway.monitor import Monitor
from batchwell_service.gateway.shortage import Shortage

log = logging.getLogger("batchwell")

POLL_SECONDS = 0.4
_KEEP_ALIVE_SECONDS = 10.0
_QUESTIONS_A_SECOND = 400  # about unfinished tasks, which are then asked after less often
_RETRY_SECONDS = 0.4
_MAX_LOST_LEASES = 5
# Bounds the number of tickets too, each of which may hold a file descriptor.
MIN_TICKET_BYTES = 128 << 10


@dataclass(eq=False)
class Ticket:
    task: Task
    size: int  # an estimate, until the task is done
    pipeline: str | None = None  # in whose figures the work counts
    counted: str | None = None  # the attempt that has been counted
    holders: int = 0
    state: Result | Pending = Pending.QUEUED
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    trouble: str | None = None  # why the last attempt failed
    lost_leases: int = 0
    due: float = 0.0  # when the broker is next asked
    running_since: float | None = None
    late_since: float | None = None  # when a second worker was asked to make it


class Tickets:
    def __init__(self, broker: Broker, budget: int, linger: float, monitor: Monitor) -> None:
        self.broker = broker
        self.held_bytes = 0
        self.survey = Survey([])
        self._shortage = Shortage()
        self._outage = Outage("the broker has not answered yet")
        self._full_budget = self._eased_budget = budget
        self._linger, self._monitor = linger, monitor
        self._tickets: dict[str, Ticket] = {}
        self._lingering: dict[Ticket, float] = {}  # done and unheld, oldest first -> its expiry
        self._to_release: list[Task] = []
        self._to_discard: list[tuple[Task, Result]] = []
        self._urgent: dict[Ticket, None] = {}
        self._late: dict[Ticket, None] = {}
        self._lateness = Lateness()
        self._pending_pause = self._all_asked_at = 0.0
        self._wake = asyncio.Event()
        self._loops: list[asyncio.Task[None]] = []

    @property
    def problem(self) -> str | None:
        """Why no batch can pass through the broker, but for those of the gateway's own workers."""
        return self._outage.reason or self._shortage.reason

    @property
    def standstill(self) -> str | None:
        """Why none can at all."""
        return None if self.broker.has_fallback else self.problem

    @property
    def budget(self) -> int:
        return min(self._eased_budget, self.survey.capacity or self._full_budget)

    @property
    def backlog(self) -> int:
        return sum(not ticket.settled.is_set() for ticket in self._tickets.values())

    async def start(self) -> None:
        await self.broker.start(self._hint)
        await self._survey()
        self._loops = [asyncio.create_task(loop) for loop in (self._pump(), self._keep_watch())]

    async def close(self) -> None:
        for loop in self._loops:
            loop.cancel()
        if self._loops:
            tasks = [*self._to_release, *(ticket.task for ticket in self._tickets.values())]
            with contextlib.suppress(Unavailable, TimeoutError):
                await asyncio.wait_for(self.broker.release(tasks), 1)
        await self.broker.close()

    def find(self, task: Task) -> Ticket | None:
        return self._tickets.get(task.id)

    def hold(self, task: Task, estimate: int, pipeline: str | None) -> Ticket:
        ticket = self._tickets.get(task.id)
        if ticket is None:
            ticket = self._tickets[task.id] = Ticket(task, 0, pipeline)
            self._resize(ticket, estimate)
            self._ask_soon(ticket)
        self._lingering.pop(ticket, None)
        ticket.holders += 1
        return ticket

    def let_go(self, ticket: Ticket) -> None:
        """A finished batch lingers, for a job that runs a little behind or reconnects."""
        ticket.holders -= 1
        if ticket.holders:
            return
        if isinstance(ticket.state, Manifest) and self._linger and self.held_bytes <= self.budget:
            self._lingering[ticket] = time.monotonic() + self._linger
        else:
            self._forget(ticket)

    def evict_one(self) -> bool:
        """Drops the oldest lingering batch, if there is one."""
        if not self._lingering:
            return False
        self._forget(next(iter(self._lingering)))
        return True

    def report_lost(self, ticket: Ticket, manifest: Manifest) -> None:
        if ticket.state is manifest:
            self._monitor.retries["lost_frame"] += 1
            self._to_discard.append((ticket.task, manifest))
            self._unsettle(ticket)
        if (now := time.monotonic()) > self._all_asked_at + POLL_SECONDS / 4:
            self._all_asked_at = now
            for other in self._tickets.values():  # frames seldom vanish alone
                self._ask_soon(other)
        elif self.find(ticket.task) is ticket:
            self._ask_soon(ticket)

    def hurry_the_late(self, tickets: Iterable[Ticket]) -> None:
        """For those of a stream that is waiting, where a second worker could help."""
        now = time.monotonic()
        for ticket in tickets:
            task, since = ticket.task, ticket.running_since
            if since and not ticket.late_since:
                is_late = self._lateness.is_late(task, now - since)
                if is_late and sum(worker.serves(task.queue) for worker in self.survey.workers) > 1:
                    self._monitor.retries["late"] += 1
                    ticket.late_since = now
            if since and ticket.late_since:  # again and again, as its own worker drops the copy
                self._late[ticket] = None
                self._wake.set()

    def _hint(self, task_id: str) -> None:
        if ticket := self._tickets.get(task_id):
            self._ask_soon(ticket)

    def _ask_soon(self, ticket: Ticket) -> None:
        self._urgent[ticket] = None
        self._wake.set()

    def _resize(self, ticket: Ticket, size: int) -> None:
        size = max(size, MIN_TICKET_BYTES)
        self.held_bytes += size - ticket.size
        ticket.size = size

    def _forget(self, ticket: Ticket) -> None:
        del self._tickets[ticket.task.id]
        self._lingering.pop(ticket, None)
        self._urgent.pop(ticket, None)
        self.held_bytes -= ticket.size
        self._to_release.append(ticket.task)
        self._wake.set()

    def _unsettle(self, ticket: Ticket) -> None:
        ticket.state = Pending.QUEUED
        ticket.settled.clear()
        if not ticket.holders:
            self._forget(ticket)

    async def _pump(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            try:
                await self._exchange()
            except Exception:
                log.exception("the exchange with the broker failed")
                await asyncio.sleep(POLL_SECONDS)

    async def _keep_watch(self) -> None:
        """Apart from the pump, which a broker that cannot be surveyed need not hold up."""
        surveying = None
        try:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                self._tidy()
                if not surveying or surveying.done():
                    surveying = asyncio.create_task(self._survey())
        finally:
            if surveying:
                surveying.cancel()

    def _tidy(self) -> None:
        now = time.monotonic()
        self._eased_budget = min(self._full_budget, int(self._eased_budget * 1.05))
        for ticket, expiry in list(self._lingering.items()):
            if expiry < now or self.held_bytes > self.budget:
                self._forget(ticket)
        pause = self.backlog / _QUESTIONS_A_SECOND - POLL_SECONDS
        self._pending_pause = min(pause, _KEEP_ALIVE_SECONDS)
        for ticket in self._tickets.values():
            if ticket.due <= now and not isinstance(ticket.state, Failure):
                self._ask_soon(ticket)

    async def _survey(self) -> None:
        try:
            self.survey = await self.broker.survey()
        except Unavailable as error:
            self._note_outage(error)
        except Exception:
            log.exception("the survey of the broker failed")
        else:
            self._outage.end()
            if self.survey.full:
                self._shortage.note(self.survey.full)

    def _note_outage(self, error: Unavailable) -> None:
        self._outage.note(error)
        for ticket in self._tickets.values():
            ticket.due = 0.0

    async def _exchange(self) -> None:
        # What an outage interrupts is dropped: keys expire, and due tickets are asked for again.
        discards, self._to_discard = self._to_discard, []
        releases, self._to_release = self._to_release, []
        asked, self._urgent = list(self._urgent), {}
        late, self._late = self._late, {}
        try:
            if releases:  # first, since the broker forgets them even if it fails
                await self.broker.release(releases)
            for task, result in discards:
                if self.find(task):  # else the broker might make it again, and keep it for ever
                    await self.broker.discard(task, result)
            if asked:
                states = await self.broker.want([ticket.task for ticket in asked])
                for ticket, state in zip(asked, states, strict=True):
                    if self.find(ticket.task) is ticket:
                        self._update(ticket, state)
            if tasks := [it.task for it in late if it.running_since and self.find(it.task) is it]:
                await self.broker.hurry(tasks)
        except Unavailable as error:
            self._note_outage(error)

    def _update(self, ticket: Ticket, state: Result | Pending) -> None:
        if isinstance(ticket.state, Failure):
            return
        if state is Pending.REQUEUED:
            self._monitor.retries["lost_worker"] += 1
            ticket.lost_leases += 1
            ticket.trouble = "a worker vanished while it made a batch, which another now makes"
            if ticket.lost_leases >= _MAX_LOST_LEASES:
                state = Failure("", "failed", _kills_whole_workers(ticket.task))
        now = time.monotonic()
        ticket.running_since = (ticket.running_since or now) if state is Pending.RUNNING else None
        if isinstance(state, Pending):
            self._unsettle(ticket)
            ticket.state, ticket.due = state, now + self._pending_pause
        elif isinstance(state, Failure) and state.may_pass:
            self._retry(ticket, state)
        else:
            if ticket.state != state:
                ticket.state = state
                self._shortage.end()
            ticket.due = now + _KEEP_ALIVE_SECONDS
            ticket.settled.set()
            if isinstance(state, Manifest):
                self._resize(ticket, state.size)
                if ticket.pipeline is not None and ticket.counted != state.attempt:
                    ticket.counted = state.attempt
                    self._monitor.count_made(ticket.pipeline, len(ticket.task.rows), state)
                    doubled = now - (ticket.late_since or now)
                    self._lateness.count(ticket.task, sum(state.seconds.values()), doubled)
                ticket.late_since = None

    def _retry(self, ticket: Ticket, failure: Failure) -> None:
        self._monitor.retries[failure.code] += 1
        if failure.code == "full":
            self._shortage.note(failure.message)
            self._eased_budget = max(min(self.held_bytes, self.budget) // 2, 8 * MIN_TICKET_BYTES)
            while self.evict_one():
                pass
        if self.find(ticket.task) is ticket:
            self._to_discard.append((ticket.task, failure))
            ticket.trouble, ticket.due = failure.message, time.monotonic() + _RETRY_SECONDS
            self._unsettle(ticket)
            self._wake.set()


def _kills_whole_workers(task: Task) -> str:
    return (
        f"{_MAX_LOST_LEASES} workers in turn vanished, supervisor and all, while they made the "
        f"batch of rows {task.rows[:64]}; check their machines' memory and these samples"
    )
