"""Decides how far each stream looks ahead, within the gateway's budget of bytes."""

import asyncio
import collections
import math
import time

from batchwell_service.broker.task import Manifest
from batchwell_service.gateway.schedule import Planned, Schedule
from batchwell_service.gateway.tickets import MIN_TICKET_BYTES, POLL_SECONDS, Ticket, Tickets
from batchwell_service.gateway.workforce import process_count

_MIN_WINDOW = 2
_HUNGRY_SECONDS = 5.0
_PLANNING_WAIT = 0.005
_SIZE_MARGIN = 1.03
_MAX_REMEMBERED_SIZES = 1024


class Window:
    """The batches that one stream has asked for. The first is the one that it sends next."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.held: collections.deque[tuple[Planned, Ticket]] = collections.deque()
        self.deferred: collections.deque[Planned] = collections.deque()
        self.planning: asyncio.Task[Planned] | None = None
        self.width = _MIN_WINDOW
        self.last_hungry = 0.0
        self.is_cramped = False  # the budget keeps it below its width

    @property
    def held_bytes(self) -> int:
        return sum(ticket.size for _, ticket in self.held)


class Lookahead:
    def __init__(self, tickets: Tickets) -> None:
        self._tickets = tickets
        self.windows: set[Window] = set()
        self._largest: dict[tuple[str, int], int] = {}  # for each kind of batch

    def open(self, schedule: Schedule) -> Window:
        window = Window(schedule)
        self.windows.add(window)
        return window

    def close(self, window: Window) -> None:
        self.windows.discard(window)
        if window.planning:
            window.planning.cancel()
        while window.held:
            self._tickets.let_go(window.held.popleft()[1])

    def advance(self, window: Window) -> None:
        self._tickets.let_go(window.held.popleft()[1])

    def note_size(self, window: Window, manifest: Manifest) -> None:
        kind = window.schedule.kind
        self._largest[kind] = max(self._largest.pop(kind, 0), manifest.size)
        if len(self._largest) > _MAX_REMEMBERED_SIZES:
            del self._largest[next(iter(self._largest))]

    def widen(self, window: Window) -> None:
        """Streams that wait share two tasks for each worker process equally."""
        now = window.last_hungry = time.monotonic()
        queue = window.schedule.queue
        workers = process_count(self._tickets.survey.workers, queue)
        hungry = sum(
            other.schedule.queue == queue and now - other.last_hungry < _HUNGRY_SECONDS
            for other in self.windows | {window}
        )
        window.width = _MIN_WINDOW + math.ceil(2 * workers / hungry)

    async def take_over(self, window: Window) -> None:
        """Starts as wide as the batches that are already asked for, as by a client's last call."""
        workers = process_count(self._tickets.survey.workers, window.schedule.queue)
        while len(window.held) < _MIN_WINDOW + 2 * workers and await self._plan_one(window):
            task = window.deferred[0].task
            if window not in self.windows or not self._tickets.find(task):
                break
            self._hold_next(window, 0)
        window.width = max(window.width, len(window.held))

    async def fill(self, window: Window) -> None:
        """Asks for more batches, as far as width and budget allow. The first is always admitted."""
        self._make_room(window, 0)
        window.is_cramped = False
        while len(window.held) < window.width and window in self.windows:
            largest = self._largest.get(window.schedule.kind)
            if largest is None and window.held:
                return  # until the first batch has shown how large they are
            if not window.deferred:
                if not await self._plan_one(window):
                    return
                continue
            task = window.deferred[0].task
            estimate = max(int((largest or 0) * _SIZE_MARGIN), MIN_TICKET_BYTES)
            fits = self._tickets.find(task) or self._make_room(window, estimate)
            if window.held and not fits:
                window.is_cramped = True
                return
            self._hold_next(window, estimate)

    def _hold_next(self, window: Window, estimate: int) -> None:
        planned = window.deferred.popleft()
        ticket = self._tickets.hold(planned.task, estimate, window.schedule.pipeline)
        window.held.append((planned, ticket))

    async def _plan_one(self, window: Window) -> bool:
        """Ordering a huge epoch takes seconds, in which the stream must go on sending."""
        planning = window.planning = window.planning or asyncio.create_task(window.schedule.next())
        await asyncio.wait([planning], timeout=_PLANNING_WAIT if window.held else POLL_SECONDS)
        if not planning.done() or planning.cancelled():
            return False
        window.planning = None
        window.deferred.append(planning.result())
        return True

    def _make_room(self, window: Window, needed: int) -> bool:
        """Drops delivered batches first, then the look-ahead of whichever stream holds most."""
        tickets = self._tickets
        while tickets.held_bytes + needed > tickets.budget:
            if tickets.evict_one():
                continue
            wide = [other for other in self.windows if len(other.held) > 1]
            richest = max(wide, key=lambda other: other.held_bytes, default=None)
            if richest is None:
                return False
            left = richest.held_bytes - richest.held[-1][1].size
            if needed and window.held and left < window.held_bytes + needed:
                return False
            planned, ticket = richest.held.pop()
            richest.deferred.appendleft(planned)
            tickets.let_go(ticket)
        return True
