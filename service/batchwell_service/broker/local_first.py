"""The broker of a gateway with both Redis and workers of its own: the other two, side by side.

A task that this gateway asks for first is its own, and goes to the embedded broker. It is offered
in Redis's queue only while a stream runs low and the processes here cannot begin it soon, and is
taken back as soon as they can.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from batchwell.wire.errors import Unavailable
from batchwell.wire.frames import Buffer
from batchwell_service.broker.base import Pending, Survey
from batchwell_service.broker.embedded import EmbeddedBroker, Lane, Runner
from batchwell_service.broker.paces import is_slow
from batchwell_service.broker.redis.broker import RedisBroker
from batchwell_service.broker.redis.queue import Line
from batchwell_service.broker.redis.store import Maker
from batchwell_service.broker.task import Failure, Manifest, Result, Task

_RENEWAL_SECONDS = 10.0
_SHORTEST_REST, _LONGEST_REST = 2.0, 60.0


@dataclass
class _Own:
    task: Task
    lane: Lane
    is_here: bool  # in the embedded broker, and not in Redis's queue
    renew_at: float
    is_shared: bool = False
    failed_elsewhere: bool = False
    sharing: asyncio.Task[None] | None = None


class LocalFirstBroker:
    """Only one of `want`, `hurry`, `discard` and `release` may run at a time."""

    kind, has_fallback = "redis", True

    def __init__(self, runner: Runner, workers: int, redis: RedisBroker) -> None:
        self._runner, self._here, self._redis = runner, EmbeddedBroker(runner, workers), redis
        self._on_result: Callable[[str], None] = lambda _: None
        self._own: dict[str, _Own] = {}
        self._offered: dict[Lane, dict[str, _Own]] = {}  # and not yet taken, the oldest first
        self._pressed: set[Lane] = set()
        self._helped: set[str] = set()  # the queues that other workers serve
        self._is_cut_off = self._is_full = False
        # After a failure that another machine may not have, tasks are left to all workers.
        self._rest, self._resting_until = 0.0, 0.0

    @property
    def has_backlog(self) -> bool:
        return self._here.has_queued or bool(self._offered)

    def is_here(self, task: Task) -> bool:
        return task.id in self._own and self._own[task.id].is_here

    def is_offering(self, task: Task) -> bool:
        return task.id in self._own and not self._own[task.id].is_here

    def look_again(self, task_id: str) -> None:
        if own := self._own.get(task_id):
            own.renew_at = 0.0
        self._on_result(task_id)

    async def start(self, on_result: Callable[[str], None]) -> None:
        self._on_result = on_result
        self._here.open(on_result)
        await self._redis.start(self.look_again)

    async def want(self, tasks: Sequence[Task]) -> list[Result | Pending]:
        states: dict[str, Result | Pending] = {}
        for task in tasks:
            own = self._own.get(task.id)
            if own and not self._can_make(task, own.failed_elsewhere) and self._is_waiting(task):
                self._disown(task)
        if not self._is_cut_off:
            with self._bearing_an_outage():
                states = await self._ask_redis(tasks)
                await self._take_back()
                states |= await self._offer(tasks)
        for task in tasks:
            if self._is_cut_off and task.id not in states and self._can_make(task):
                self._bring_here(self._own.get(task.id) or self._adopt(task))
            if (own := self._own.get(task.id)) and own.is_here:
                states[task.id] = self._state_here(own)
        # One that must wait for Redis does not keep the others' results from being told.
        return [states.get(task.id, Pending.QUEUED) for task in tasks]

    def has_process_for(self, task: Task) -> bool:
        return self._runner.serves(task.queue)

    def press(self, task: Task) -> None:
        if task.queue in self._helped:
            self._pressed.add(self._here.lane_of(task))

    async def hurry(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if own := self._own.get(task.id):
                own.renew_at = 0.0  # if Redis has lost the hold on it, no other worker would help
        if not self._is_cut_off:
            with self._bearing_an_outage():
                await self._redis.hurry(tasks)

    async def read(self, task: Task, manifest: Manifest, first: int) -> list[Buffer]:
        frames = await self._here.read(task, manifest, first)
        return frames or await self._redis.read(task, manifest, first)

    async def discard(self, task: Task, result: Result) -> None:
        if (own := self._own.get(task.id)) and own.is_here and self._here.keep(task) == result:
            self._disown(task)
            if isinstance(result, Failure) and time.monotonic() > self._resting_until:
                self._rest = min(max(2 * self._rest, _SHORTEST_REST), _LONGEST_REST)
                self._resting_until = time.monotonic() + self._rest
        elif isinstance(result, Failure) and self._can_make(task, however_slowly=True):
            # What failed elsewhere, or found Redis full, would do so again.
            self._bring_here(own := own or self._adopt(task))
            own.failed_elsewhere = True
        if not self._is_cut_off:
            with self._bearing_an_outage():
                await self._redis.discard(task, result)

    async def release(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._disown(task)
        if self._is_cut_off:
            self._redis.queue.forget(tasks)
        else:
            with self._bearing_an_outage():
                await self._redis.release(tasks)

    async def survey(self) -> Survey:
        self._here.tidy()
        try:
            survey = await self._redis.survey()
        except Unavailable:
            self._is_cut_off = True
            raise
        self._is_cut_off, self._is_full = False, bool(survey.full)
        others = [] if survey.full else [it for it in survey.workers if it.id != self._runner.id]
        self._helped = {
            offer.queue
            for worker in others
            for offer in worker.offers
            if offer.processes and worker.serves(offer.queue)
        }
        return survey

    async def close(self) -> None:
        self._here.shut()
        await self._redis.close()

    @contextlib.contextmanager
    def _bearing_an_outage(self) -> Iterator[None]:
        """Until a survey succeeds, the workers here make everything."""
        try:
            yield
        except Unavailable:
            self._is_cut_off = True

    def _can_make(self, task: Task, however_slowly: bool = False) -> bool:
        """A slow machine leaves its tasks to the others, as long as those can deliver them."""
        is_quick_enough = however_slowly or self._is_full or not is_slow(self._runner, task.queue)
        is_fit = time.monotonic() > self._resting_until and is_quick_enough
        return (is_fit or self._is_cut_off) and self._runner.serves(task.queue)

    def _is_waiting(self, task: Task) -> bool:
        own = self._own[task.id]
        if own.is_here:
            return self._here.keep(task) is Pending.QUEUED
        return task.id in self._offered.get(own.lane, ())

    async def _ask_redis(self, tasks: Sequence[Task]) -> dict[str, Result | Pending]:
        """Returns the states of those that are not this gateway's own."""
        now, asked, will_make = time.monotonic(), [], set()
        for task in tasks:
            if own := self._own.get(task.id):
                if own.is_here and not own.is_shared and own.renew_at > now:
                    continue
                own.renew_at = now + _RENEWAL_SECONDS
            asked.append(task)
            if own or (self._can_make(task) and not self._redis.queue.has(task, Line.MAIN)):
                will_make.add(task.id)
        others, found = [], []
        for task, it in zip(asked, await self._redis.hold(asked, will_make), strict=True):
            own = self._own.get(task.id)
            if it is Maker.THIS or it is Maker.THIS_FOR_OTHERS:
                (own or self._adopt(task)).is_shared = it is Maker.THIS_FOR_OTHERS
            elif own and own.is_here and not self._is_outrun(task, it):
                own.is_shared = False
            else:
                self._disown(task)
                others.append(task)
                found.append(it)
        states = await self._redis.queue_unclaimed(others, found)
        return {task.id: state for task, state in zip(others, states, strict=True)}

    def _is_outrun(self, task: Task, found: Result | Maker) -> bool:
        return not isinstance(found, Maker) and isinstance(self._here.keep(task), Pending)

    def _adopt(self, task: Task) -> _Own:
        lane, renew_at = self._here.lane_of(task), time.monotonic() + _RENEWAL_SECONDS
        own = self._own[task.id] = _Own(task, lane, False, renew_at)
        if lane in self._offered:  # it must not pass those
            self._offered[lane][task.id] = own
        else:
            self._bring_here(own)
        return own

    def _bring_here(self, own: _Own) -> None:
        self._end_offer(own)
        own.is_here = True
        self._here.keep(own.task, own.lane)

    def _end_offer(self, own: _Own) -> None:
        offered = self._offered.get(own.lane, {})
        if offered.pop(own.task.id, None) and not offered:
            del self._offered[own.lane]

    def _disown(self, task: Task) -> None:
        if own := self._own.pop(task.id, None):
            self._end_offer(own)
            self._here.drop(task)

    async def _take_back(self) -> None:
        queue = self._redis.queue
        for lane in list(self._offered):
            while lane in self._offered and (room := self._here.room_in(lane)) > 0:
                oldest = list(itertools.islice(self._offered[lane].values(), room))
                queued = [own.task for own in oldest if queue.has(own.task, Line.SPARE)]
                pairs = zip(queued, await queue.take_back(queued), strict=True)
                taken = {task.id for task, is_back in pairs if not is_back}
                for own in oldest:
                    (self._end_offer if own.task.id in taken else self._bring_here)(own)

    async def _offer(self, tasks: Sequence[Task]) -> dict[str, Pending]:
        """Also follows those of the tasks that are on offer or have been taken."""
        away = {task.id: self._own[task.id] for task in tasks if self.is_offering(task)}
        while self._pressed:
            if (lane := self._pressed.pop()) not in self._offered:
                for task in self._here.surplus(lane):
                    self._here.drop(task)
                    own = away[task.id] = self._own[task.id]
                    own.is_here, own.lane = False, lane  # its job may have had another since
                    self._offered.setdefault(lane, {})[task.id] = own
        states = await self._redis.ensure([own.task for own in away.values()], Line.SPARE)
        for task_id, own in away.items():
            if states[task_id] is Pending.RUNNING:
                self._end_offer(own)
            elif task_id not in (offered := self._offered.get(own.lane, {})):  # its worker died
                self._offered[own.lane] = {task_id: own} | offered
        return states

    def _state_here(self, own: _Own) -> Result | Pending:
        state = self._here.keep(own.task)
        if isinstance(state, Manifest):
            self._rest = 0.0
        if isinstance(state, Pending) or (isinstance(state, Failure) and state.may_pass):
            return state
        if own.is_shared and not (self._is_cut_off or own.sharing):
            own.sharing = asyncio.create_task(self._share(own, state))
        return state

    async def _share(self, own: _Own, result: Result) -> None:
        """If Redis is away, the others' next question brings another try."""
        with contextlib.suppress(Unavailable):
            if isinstance(result, Failure):
                await self._redis.share(own.task, result, [])
            elif frames := await self._here.read(own.task, result, 0):
                await self._redis.share(own.task, result, frames)
        own.is_shared, own.sharing = False, None
