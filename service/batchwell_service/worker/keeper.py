"""Starts and ends one slot's processes."""

import asyncio
import collections
import logging
import time
from typing import TYPE_CHECKING

from batchwell.wire.errors import Error
from batchwell_service.broker.task import Failure
from batchwell_service.pipeline import Pipeline
from batchwell_service.worker.child import Child, Death
from batchwell_service.worker.slot import Slot

if TYPE_CHECKING:
    from batchwell_service.worker.pool import Pool

log = logging.getLogger("batchwell")


class Keeper:
    def __init__(self, pool: "Pool") -> None:
        self.slot, self._pool = Slot(), pool
        self._starting: dict[asyncio.Task[None], list[Pipeline]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._failures = collections.Counter[Pipeline]()
        self._next_try: dict[Pipeline, float] = {}
        self._joined: set[Pipeline] = set()  # those last given to one process together

    @property
    def is_replacing(self) -> bool:
        return bool(self._starting and self.slot.children)

    @property
    def is_settled(self) -> bool:
        wanted = self._pool.pipelines.values()
        return all(self.slot.has(each) or each in self._next_try for each in wanted)

    def tend(self, may_replace: bool) -> None:
        pool, slot = self._pool, self.slot
        for child in list(slot.children):
            # If it is at work, its runner finds out what became of it.
            if not child.is_alive and not pool.turns.is_running(child):
                self.bury(child)
        for child in slot.needless(pool.pipelines):
            if not pool.turns.is_using(child):
                self._end(child)
        for child in slot.children:
            child.forget(list(child.pipelines.keys() - pool.pipelines.keys()))
        for pipeline in self._failures.keys() - pool.pipelines.values():
            self._forgive(pipeline)
        for starting, pipelines in list(self._starting.items()):
            if set(pipelines).isdisjoint(pool.pipelines.values()):  # it may hang for ever
                del self._starting[starting]
                starting.cancel()
                self._closing.add(starting)
                starting.add_done_callback(self._closing.discard)
        if (may_replace or not slot.children) and (pipelines := self._to_open()):
            starting = asyncio.create_task(self._start(pipelines))
            self._starting[starting] = pipelines

    def bury(self, child: Child) -> None:
        if not self._pool.draining:
            log.warning("worker process %d has ended; starting another", child.pid)
        self._pool.restarts += 1
        self._end(child)

    async def close(self) -> None:
        for starting in self._starting:
            starting.cancel()
        for child in list(self.slot.children):
            self._end(child)
        await asyncio.gather(*self._starting, *self._closing, return_exceptions=True)

    def _end(self, child: Child) -> None:
        self.slot.children.remove(child)
        child.kill()
        self._closing.add(closing := asyncio.create_task(child.close()))
        closing.add_done_callback(self._closing.discard)

    def _to_open(self) -> list[Pipeline]:
        slot, now, wanted = self.slot, time.monotonic(), self._pool.pipelines.values()
        coming = {each for pipelines in self._starting.values() for each in pipelines}
        held = [each for each in wanted if slot.has(each)]
        self._joined.intersection_update(held)
        missing = [
            each
            for each in wanted
            if not (slot.has(each) or each in coming or self._next_try.get(each, 0) > now)
        ]
        if missing:  # the user's code may be slow to open, so these need not wait for it
            return missing + [each for each in held if not each.blueprint.has_user_code]
        is_spread = len({slot.child_for(each.queue) for each in held}) > 1
        if is_spread and not self._starting and self._joined != set(held):
            self._joined = set(held)
            return held
        return []

    async def _start(self, pipelines: list[Pipeline]) -> None:
        pool, child = self._pool, None
        try:
            child = pool.new_child(pipelines)
            refusals = await child.start()
        except (Death, Error, OSError) as error:
            refusals = self._blame(error, pipelines)
        else:
            self.slot.add(child, pool.pipelines)
            for pipeline in child.pipelines.values():
                self._forgive(pipeline)
                pool.refusals.pop(pipeline.queue, None)
            child = None
        finally:
            if child:
                await child.close()
        self._starting = {it: each for it, each in self._starting.items() if each is not pipelines}
        for pipeline in set(pipelines).intersection(pool.pipelines.values()):
            if (refusal := refusals.get(pipeline.queue)) and not self.slot.has(pipeline):
                self._put_off(pipeline, refusal)
        pool.tend()

    def _blame(self, error: Exception, pipelines: list[Pipeline]) -> dict[str, Failure]:
        if not isinstance(error, Death):
            return {each.queue: Failure("", "failed", str(error)) for each in pipelines}
        if error.from_outside and not any(self._failures[each] for each in pipelines):
            self._failures.update(pipelines)  # once may be chance
            self._pool.restarts += 1
            return {}
        culprits = [pipelines[error.suspect[0]]] if error.suspect else pipelines
        failure = Failure("", "failed", f"it {error.how}")
        return {each.queue: failure for each in culprits}

    def _forgive(self, pipeline: Pipeline) -> None:
        del self._failures[pipeline]
        self._next_try.pop(pipeline, None)

    def _put_off(self, pipeline: Pipeline, refusal: Failure) -> None:
        self._failures[pipeline] += 1
        pause = min(0.25 * 2.0 ** min(self._failures[pipeline], 8), 30)
        self._next_try[pipeline] = time.monotonic() + pause
        if self._pool.refusals.get(pipeline.queue) != refusal:
            log.error("a worker process cannot start %r: %s", pipeline.name, refusal.message)
        self._pool.refusals[pipeline.queue] = refusal
