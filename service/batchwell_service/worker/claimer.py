"""Chooses which of the tasks in Redis a worker takes."""

import asyncio
import time
from collections.abc import Iterable

from batchwell_service.broker.base import GRACE_SECONDS, WorkerInfo
from batchwell_service.broker.local_first import LocalFirstBroker
from batchwell_service.broker.paces import is_slow
from batchwell_service.broker.redis.keys import (
    every_lane_of,
    lanes_of,
    late_lane,
    main_lane,
    spare_lane,
)
from batchwell_service.broker.redis.queue import Claim, TaskQueue
from batchwell_service.broker.redis.store import FrameStore
from batchwell_service.broker.task import Manifest, Result
from batchwell_service.worker.runner import Runner

_PAUSE_SECONDS = 0.2
_QUICK_SECONDS = 0.002  # such a batch costs less than asking whether it is still wanted
_SECONDS_BETWEEN_TRIALS = 3.0  # in which a slow worker finds out whether it still is
_SECONDS_TO_FIND_A_TRIAL = 10.0


class Claimer:
    def __init__(
        self, runner: Runner, queue: TaskQueue, store: FrameStore, home: LocalFirstBroker | None
    ) -> None:
        self._runner, self._queue, self._store, self._home = runner, queue, store, home
        self.workers: list[WorkerInfo] = []  # all of them, as last seen
        self._quick_queue: str | None = None
        self._next_trial = self._no_late_tasks_until = 0.0

    async def claim(self, queues: list[str], room: int, is_idle: bool) -> list[Claim]:
        """Waits briefly if there is none. A worker is idle if it has no task from Redis."""
        return await self._wanted(await self._take(queues, room, is_idle))

    def note_end(self, claim: Claim, result: Result | None) -> None:
        is_quick = isinstance(result, Manifest) and sum(result.seconds.values()) < _QUICK_SECONDS
        self._quick_queue = claim.task.queue if is_quick else None
        self._next_trial = time.monotonic() + _SECONDS_BETWEEN_TRIALS

    def _lanes_to_read(self, queues: list[str], room: int) -> list[str]:
        wants_late = time.monotonic() >= self._no_late_tasks_until
        is_needed_at_home = self._home and (not room or self._home.has_backlog)
        if room and wants_late and not is_needed_at_home:
            return all_lanes(queues)
        mains = self._runner.admitted(lane for queue in queues for lane in lanes_of(queue))
        lates = self._runner.admitted(map(late_lane, queues)) if wants_late else []
        return [*lates, *mains, *(() if is_needed_at_home else map(spare_lane, mains))]

    async def _take(self, queues: list[str], room: int, is_idle: bool) -> list[Claim]:
        slow = [queue for queue in queues if is_slow(self._runner, queue)]
        for queue in slow if room else ():
            if claim := await self._take_what_can_wait(queue, is_idle):
                return [claim]
        is_overdue = time.monotonic() > self._next_trial + _SECONDS_TO_FIND_A_TRIAL
        if slow and room and is_overdue and is_idle:
            slow, room = [], 1  # no task ever waits while others are idle, so it lines up with them
        if lanes := self._lanes_to_read([queue for queue in queues if queue not in slow], room):
            return await self._queue.take(self._runner.id, lanes, room)
        await asyncio.sleep(_PAUSE_SECONDS if room else 0)
        return []

    async def _take_what_can_wait(self, queue: str, is_idle: bool) -> Claim | None:
        """One that the others would reach only after this worker had finished it."""
        quick = [it for it in self.workers if it.serves(queue) and not is_slow(it, queue)]
        ahead = int((self._runner.slowness[queue] - 1) * sum(len(it.pids) for it in quick))
        is_trial = is_idle and time.monotonic() > self._next_trial
        lanes = [*lanes_of(queue), *map(spare_lane, lanes_of(queue))]
        return await self._queue.take_last(self._runner.id, lanes, 0 if is_trial else ahead)

    async def _wanted(self, claims: list[Claim]) -> list[Claim]:
        """Drops the others from the queue. A gateway that still wants one puts it in again."""
        answers, wanted = [True] * len(claims), []
        if any(claim.task.queue != self._quick_queue for claim in claims):
            answers = await self._store.are_wanted([claim.task for claim in claims])
        for claim, is_wanted in zip(claims, answers, strict=True):
            task, home = claim.task, self._home
            # Its first attempt here may have ended since the copy was queued.
            is_here = self._runner.has(task) or (home and home.is_here(task))
            if claim.lane == late_lane(task.queue) and is_here:
                self._no_late_tasks_until = time.monotonic() + 2 * GRACE_SECONDS
                await self._queue.finish(claim)
            elif home and claim.lane != main_lane(claim.lane) and home.is_offering(task):
                await self._queue.finish(claim)
                home.look_again(task.id)
            elif is_wanted:
                wanted.append(claim)
            else:
                await self._queue.finish(claim)
        return wanted


def all_lanes(queues: Iterable[str]) -> list[str]:
    return [lane for queue in queues for lane in every_lane_of(queue)]
