"""Feeds a pool from Redis: takes tasks, keeps their leases, and publishes their results.

Leases are renewed here, not in the worker processes, so a sample that holds the interpreter's
lock for minutes does not lose its task.
"""

import asyncio
import contextlib
import functools
import itertools
import logging

from batchwell.wire.errors import Unavailable
from batchwell_service.broker.base import GRACE_SECONDS, WorkerInfo
from batchwell_service.broker.local_first import LocalFirstBroker
from batchwell_service.broker.outage import Outage
from batchwell_service.broker.paces import slowness_of
from batchwell_service.broker.redis.commands import Commands
from batchwell_service.broker.redis.keys import late_lane, main_lane
from batchwell_service.broker.redis.queue import Claim, TaskQueue
from batchwell_service.broker.redis.roster import Roster
from batchwell_service.broker.redis.store import FrameStore
from batchwell_service.broker.task import Failure, Result
from batchwell_service.worker.claimer import Claimer, all_lanes
from batchwell_service.worker.runner import Runner

log = logging.getLogger("batchwell")

_HEARTBEAT_SECONDS = GRACE_SECONDS
_BEATS_BETWEEN_RENEWALS_OF_LANES = 10
_RETRY_SECONDS, _GLANCE_SECONDS = 0.2, 0.1


class RedisWorker:
    def __init__(self, runner: Runner, url: str, home: LocalFirstBroker | None = None) -> None:
        """`home` is the broker of the gateway in this process, whose own tasks come first."""
        self._home = home
        self._redis = Commands(url)
        self._queue, self._store = TaskQueue(self._redis), FrameStore(self._redis)
        self._roster = Roster(self._redis, "workers", WorkerInfo)
        self._pool, self._runner = runner.pool, runner
        self._claimer = Claimer(runner, self._queue, self._store, home)
        self._claims: dict[bytes, Claim] = {}
        self._stopping = False
        self._outage = Outage()
        self._outages_in_a_row = 0
        self._taking: asyncio.Task[None] | None = None
        self._beating: asyncio.Task[None] | None = None
        self._is_blocked_in_redis = False

    def why_not_working(self) -> str | None:
        if self._pool.is_down:  # the cause stays in the log, since probes need no token
            return "the worker's processes have ended and cannot be restarted; see its log"
        return self._outage.reason

    async def start(self) -> None:
        self._beating = asyncio.create_task(self._beat())
        self._taking = asyncio.create_task(self._take())
        await self._pool.start()

    async def drain(self, seconds: float) -> None:
        """Takes no more tasks, and finishes those in hand."""
        self._stopping = self._pool.draining = True
        if self._taking and self._is_blocked_in_redis:  # it may yet come back with a task
            await asyncio.wait([self._taking], timeout=2)
        await self._runner.drain(seconds)

    async def close(self) -> None:
        loops = [loop for loop in (self._taking, self._beating) if loop]
        for loop in loops:
            loop.cancel()
        await asyncio.gather(*loops, return_exceptions=True)
        await self._runner.close()
        with contextlib.suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._roster.leave(self._runner.id), 1)
        self._redis.close()

    def _queues(self) -> list[str]:
        return [queue for queue in self._pool.pipelines if self._pool.serves(queue)]

    async def _take(self) -> None:
        prepared: set[str] = set()
        while not self._stopping:
            room = await self._runner.room()
            if self._outages_in_a_row > 1:  # it is always free, and would take all others' tasks
                await asyncio.sleep(min(_RETRY_SECONDS * (self._outages_in_a_row - 1), 2))
            if self._home and not (room or self._claims):  # only its own tasks keep it busy
                await asyncio.sleep(_GLANCE_SECONDS)
            if self._stopping:
                return
            self._is_blocked_in_redis, queues = True, self._queues()
            try:
                await self._redis.raise_if_still_refused()  # it could not finish what it took
                await self._queue.forget_idle_consumers(all_lanes(set(queues) - prepared))
                prepared = set(queues)
                claims = await self._claimer.claim(queues, room, is_idle=not self._claims)
            except Unavailable:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            finally:
                self._is_blocked_in_redis = False
            for claim in claims:
                self._claims[claim.key] = claim
                finish = functools.partial(self._finish, claim)
                self._runner.launch(claim.task, main_lane(claim.lane), finish)

    async def _finish(self, claim: Claim, result: Result | None) -> None:
        try:
            if not result:
                self._judge_pace()  # before it takes the next
            self._claimer.note_end(claim, result)
            is_outage = isinstance(result, Failure) and result.code == "unavailable"
            self._outages_in_a_row = self._outages_in_a_row + 1 if is_outage else 0
            with contextlib.suppress(Unavailable):  # what Redis misses is asked for again
                await self._hand_in(claim, result)
        finally:
            self._claims.pop(claim.key, None)

    async def _hand_in(self, claim: Claim, result: Result | None) -> None:
        # A second attempt's mishap must not end the first, which may be going well.
        is_mishap = isinstance(result, Failure) and result.may_pass
        if result and not (is_mishap and claim.lane == late_lane(claim.task.queue)):
            with contextlib.suppress(Unavailable):
                return await self._store.publish(claim.task, result, claim.finishing)
        return await self._queue.finish(claim)  # a lease left to expire would count as a death

    async def _beat(self) -> None:
        unwanted: set[bytes] = set()
        for beat in itertools.count():
            try:
                await self._roster.report(self._judge_pace())
                claims = list(self._claims.values())
                lanes = [] if beat % _BEATS_BETWEEN_RENEWALS_OF_LANES else all_lanes(self._queues())
                await self._queue.renew(self._runner.id, lanes, claims)
                unwanted = await self._abandon_unwanted(claims, unwanted)
                self._claimer.workers = await self._roster.recent()
                self._runner.cluster_nodes = self._redis.link.known_nodes()
                await self._redis.raise_if_still_refused()
                self._outage.end()
            except Unavailable as error:
                self._outage.note(error)
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    def _judge_pace(self) -> WorkerInfo:
        info = self._runner.info(self._redis.rights.refusal)
        self._runner.slowness = info.slowness = slowness_of(
            info, self._claimer.workers, info.slowness
        )
        return info

    async def _abandon_unwanted(self, claims: list[Claim], before: set[bytes]) -> set[bytes]:
        """Those that nobody wanted at the last beat either. Returns the keys for the next."""
        answers = await self._store.are_wanted([claim.task for claim in claims])
        unwanted = [
            claim for claim, is_wanted in zip(claims, answers, strict=True) if not is_wanted
        ]
        for claim in unwanted:
            if claim.key in before:
                self._runner.abandon(claim.task)
        return {claim.key for claim in unwanted}
