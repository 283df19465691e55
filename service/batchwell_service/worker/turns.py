"""Shares the processes' time among jobs. The one that has had least of it lately goes first.

A lane is a job's name here. A batch gives way between two samples, and goes on in its process.
"""

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from dataclasses import dataclass

from batchwell_service.broker.task import Task
from batchwell_service.worker.child import Child, Death
from batchwell_service.worker.slot import Slot

SLICE_SECONDS = 0.02
_MEMORY_SECONDS = 2.0  # after which a lane's use counts for a third
_LEAD_SECONDS = 0.1  # of use, before a lane gives way


@dataclass(eq=False)
class Turn:
    """A task's claim on the processes, from its start to its end."""

    task: Task
    lane: Hashable
    wants_hint: bool = False
    is_abandoned: bool = False
    slot: Slot | None = None  # where it runs, is paused, or has sent its hint
    child: Child | None = None  # which holds its samples so far


class Abandoned(Exception):
    """Nobody wants the task any more."""


class Turns:
    def __init__(self, slots: Sequence[Slot], why_unserved: Callable[[str], str | None]) -> None:
        self._slots, self._why_unserved = slots, why_unserved
        self._waiting: dict[Turn, asyncio.Future[Child]] = {}
        self._running: dict[Slot, Turn] = {}
        self._use: dict[Hashable, float] = {}  # seconds, of which the older count for less
        self._charged = time.monotonic()
        self._review: asyncio.TimerHandle | None = None

    @property
    def is_contended(self) -> bool:
        return len(self._use) > 1

    def use(self, lane: Hashable) -> float:
        return self._use.get(lane, 0.0)

    def is_behind(self, lane: Hashable, other: Hashable) -> bool:
        return self.use(lane) + _LEAD_SECONDS < self.use(other)

    def is_using(self, child: Child) -> bool:
        return any(turn.child is child for turn in (*self._running.values(), *self._waiting))

    def is_running(self, child: Child) -> bool:
        return any(turn.child is child for turn in self._running.values())

    @contextlib.asynccontextmanager
    async def taken(self, turn: Turn) -> AsyncIterator[Child]:
        """Raises Abandoned, or Death if no process can be had."""
        granted = self._waiting[turn] = asyncio.get_running_loop().create_future()
        try:
            self.deal()
            yield await granted
        finally:
            self._waiting.pop(turn, None)
            if turn.slot and self._running.get(turn.slot) is turn:
                self.charge()
                del self._running[turn.slot]
            # Not at once, so that a paused turn is waiting again by then.
            asyncio.get_running_loop().call_soon(self.deal)

    def abandon(self, turn: Turn) -> None:
        turn.is_abandoned = True
        if turn.child and turn not in self._waiting:
            turn.child.activity.ask_to_pause(True)
        self.deal()

    def deal(self) -> None:
        """Call it when a slot has gained or lost a process."""
        for turn, granted in list(self._waiting.items()):
            if turn.slot and turn.child and turn.child not in turn.slot.children:
                turn.slot = turn.child = None  # it starts anew
            if granted.done():
                del self._waiting[turn]
            elif turn.is_abandoned:
                self._waiting.pop(turn).set_exception(Abandoned())
            elif not turn.child and (reason := self._why_unserved(turn.task.queue)):
                self._waiting.pop(turn).set_exception(Death(reason, from_outside=True))
        if self._waiting:
            self.charge()
            self._fill_free_slots()
            self._send_hints()
        if self._waiting and not self._review:
            loop = asyncio.get_running_loop()
            self._review = loop.call_later(SLICE_SECONDS, self._make_way)

    def charge(self) -> None:
        """Brings each lane's use up to now."""
        before, self._charged = self._charged, time.monotonic()
        kept = math.exp((before - self._charged) / _MEMORY_SECONDS)
        running = collections.Counter(turn.lane for turn in self._running.values())
        for lane, seconds in list(self._use.items()):
            self._use[lane] = seconds * kept + running[lane] * (1 - kept) * _MEMORY_SECONDS
            if not running[lane] and self._use[lane] < 1e-5:
                del self._use[lane]

    def _fill_free_slots(self) -> None:
        claimed = {turn.slot for turn in self._waiting}
        free = [slot for slot in self._slots if slot not in self._running]
        for turn in sorted(self._waiting, key=lambda turn: (self.use(turn.lane), not turn.child)):
            if not free:
                return
            if fitting := [slot for slot in free if _fits(turn, slot)]:
                slot = min(fitting, key=lambda slot: (slot is not turn.slot, slot in claimed))
                free.remove(slot)
                self._grant(turn, slot)

    def _grant(self, turn: Turn, slot: Slot) -> None:
        child = turn.child or slot.child_for(turn.task.queue)
        assert child
        child.activity.ask_to_pause(False)
        turn.slot, turn.child = slot, child
        self._running[slot] = turn
        self._use.setdefault(turn.lane, 0.0)
        self._waiting.pop(turn).set_result(child)

    def _send_hints(self) -> None:
        for turn in self._waiting:
            if turn.wants_hint and not turn.slot:
                claimed = {other.slot for other in self._waiting}
                for slot in self._running:
                    if slot not in claimed and (child := slot.child_for(turn.task.queue)):
                        turn.slot = slot
                        child.hint(turn.task)
                        break

    def _make_way(self) -> None:
        """Each waiting turn may ask one turn that is ahead of it to pause."""
        self._review = None
        self.charge()
        running = sorted(self._running.items(), key=lambda pair: -self.use(pair[1].lane))
        for turn in sorted(self._waiting, key=lambda turn: self.use(turn.lane)):
            for place, (slot, other) in enumerate(running):
                if not self.is_behind(turn.lane, other.lane):
                    break
                if other.child and _fits(turn, slot):
                    other.child.activity.ask_to_pause(True)
                    del running[place]
                    break
        if self._waiting:
            self._review = asyncio.get_running_loop().call_later(SLICE_SECONDS, self._make_way)


def _fits(turn: Turn, slot: Slot) -> bool:
    return turn.slot is slot if turn.child else bool(slot.child_for(turn.task.queue))
