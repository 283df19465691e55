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
_SECONDS_BETWEEN_FAILED_SEARCHES = 0.05
_MOST_COMPARED = 16  # windows, in a search for room
_MOST_AWAITED_SLOWNESS = 8


class Window:
    """The batches that one stream has asked for. The first is the one that it sends next."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.held: collections.deque[tuple[Planned, Ticket]] = collections.deque()
        self.deferred: collections.deque[Planned] = collections.deque()
        self.planning: asyncio.Task[Planned] | None = None
        self.width = _MIN_WINDOW
        self.is_cramped = False  # the budget keeps it below its width
        self.is_closed = False

    @property
    def held_bytes(self) -> int:
        return sum(ticket.size for _, ticket in self.held)


class Lookahead:
    def __init__(self, tickets: Tickets) -> None:
        self._tickets = tickets
        self._largest: dict[tuple[str, int], int] = {}  # for each kind of batch
        # By queue: the streams that have waited of late, and when, the earliest first.
        self._hungry: dict[str, collections.OrderedDict[Window, float]] = {}
        self._no_room_until = 0.0
        self._wide = collections.OrderedDict[Window, None]()  # all that hold over one, and others

    def close(self, window: Window) -> None:
        window.is_closed = True
        self._wide.pop(window, None)
        self.sate(window)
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
        """Streams that wait share the tasks that keep all worker processes busy equally."""
        if window.is_closed:
            return
        now, queue = time.monotonic(), window.schedule.queue
        hungry = self._hungry.setdefault(queue, collections.OrderedDict())
        hungry[window] = now
        hungry.move_to_end(window)
        while now - next(iter(hungry.values())) >= _HUNGRY_SECONDS:
            hungry.popitem(last=False)
        window.width = _MIN_WINDOW + math.ceil(self._enough_tasks(queue) / len(hungry))

    def sate(self, window: Window) -> None:
        """It no longer counts among the streams that wait."""
        hungry = self._hungry.get(window.schedule.queue)
        if hungry and hungry.pop(window, None) and not hungry:
            del self._hungry[window.schedule.queue]

    def _enough_tasks(self, queue: str) -> float:
        """Two for each process, or as many as give a slower worker time to finish one."""
        workers = self._tickets.survey.workers
        ratios = (worker.slowness.get(queue, 1.0) for worker in workers)
        slowest = max((it for it in ratios if it <= _MOST_AWAITED_SLOWNESS), default=1.0)
        return (1 + slowest) * process_count(workers, queue)

    async def take_over(self, window: Window) -> None:
        """Starts as wide as the batches that are already asked for, as by a client's last call."""
        most = _MIN_WINDOW + self._enough_tasks(window.schedule.queue)
        while len(window.held) < most and await self._plan_one(window):
            task = window.deferred[0].task
            if window.is_closed or not self._tickets.find(task):
                break
            self._hold_next(window, 0)
        window.width = max(window.width, len(window.held))

    async def fill(self, window: Window) -> None:
        """Asks for more batches, as far as width and budget allow. The first is always admitted."""
        self._make_room(window, 0)
        window.is_cramped = False
        while len(window.held) < window.width and not window.is_closed:
            largest = self._largest.get(window.schedule.kind)
            if largest is None and window.held:
                break  # until the first batch has shown how large they are
            if not window.deferred:
                if not await self._plan_one(window):
                    break
                continue
            task = window.deferred[0].task
            estimate = max(int((largest or 0) * _SIZE_MARGIN), MIN_TICKET_BYTES)
            fits = self._tickets.find(task) or self._make_room(window, estimate)
            if window.held and not fits:
                window.is_cramped = True
                break
            self._hold_next(window, estimate)
        if window.held and not window.held[(len(window.held) - 1) // 2][1].settled.is_set():
            self._tickets.broker.press(window.held[-1][1].task)

    def _hold_next(self, window: Window, estimate: int) -> None:
        planned = window.deferred.popleft()
        ticket = self._tickets.hold(planned.task, estimate, window.schedule.pipeline)
        window.held.append((planned, ticket))
        if len(window.held) > 1:
            self._wide[window] = None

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
            if needed and window.held and time.monotonic() < self._no_room_until:
                return False
            wide = self._some_wide()
            richest = max(wide, key=lambda other: other.held_bytes, default=None)
            if richest is None:
                return False
            left = richest.held_bytes - richest.held[-1][1].size
            if needed and window.held and left < window.held_bytes + needed:
                if len(wide) == _MOST_COMPARED:
                    self._no_room_until = time.monotonic() + _SECONDS_BETWEEN_FAILED_SEARCHES
                return False
            planned, ticket = richest.held.pop()
            richest.deferred.appendleft(planned)
            tickets.let_go(ticket)
        return True

    def _some_wide(self) -> list[Window]:
        """Of many windows that hold more than their next batch, each call gives others."""
        found: list[Window] = []
        while self._wide and len(found) < _MOST_COMPARED:
            if len((window := self._wide.popitem(last=False)[0]).held) > 1:
                found.append(window)
        self._wide.update(dict.fromkeys(found))
        return found
