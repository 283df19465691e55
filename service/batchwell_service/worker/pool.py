"""Keeps worker processes alive for the versions that a catalog has open.

A process opens its pipelines when it starts, and never another. For a new version a new process
starts beside it, so no stream waits, and no process runs two editions of the user's code.
"""

import asyncio
import gc
from collections.abc import Sequence
from typing import IO

from batchwell.wire.errors import Error
from batchwell_service.broker.task import Failure
from batchwell_service.pipeline import Pipeline
from batchwell_service.pipeline.cache_memory import cache_memory
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.worker.child import TICK_SECONDS, Child
from batchwell_service.worker.keeper import Keeper
from batchwell_service.worker.turns import Turns

_RELEASE_SECONDS = 1.0  # in which streams and processes let go of a closed version


class Pool:
    def __init__(self, catalog: Catalog, size: int, redis_url: str | None) -> None:
        self.pipelines: dict[str, Pipeline] = {}  # by queue
        self.size, self.restarts, self.draining = size, 0, False
        self.refusals: dict[str, Failure] = {}  # by queue: why the last process did not open it
        self.redis_url = redis_url
        self._caches: dict[Pipeline, IO[bytes] | None] = {}
        self._keepers = [Keeper(self) for _ in range(size)]
        self.slots = [keeper.slot for keeper in self._keepers]
        self.turns = Turns(self.slots, self._why_unserved)
        self._changed = asyncio.Event()
        self._keeping: asyncio.Task[None] | None = None
        self._collecting: asyncio.TimerHandle | None = None
        self._catalog, catalog.on_change = catalog, self._follow_catalog
        self._follow_catalog()

    @property
    def ready(self) -> list[Child]:
        """The newest process of each slot."""
        return [slot.children[0] for slot in self.slots if slot.children]

    @property
    def is_down(self) -> bool:
        """No process is left, and the last try to start one failed."""
        return bool(self.refusals) and not self.ready

    @property
    def is_settled(self) -> bool:
        """Every slot has opened each pipeline, or has failed to."""
        return all(keeper.is_settled for keeper in self._keepers)

    def processes_for(self, queue: str) -> int:
        return sum(bool(slot.child_for(queue)) for slot in self.slots)

    def serves(self, queue: str) -> bool:
        return any(slot.child_for(queue) for slot in self.slots)

    def _follow_catalog(self) -> None:
        """Of two versions with one queue, the newer counts."""
        if self.pipelines:  # each refers to itself, and a full collection may never come due
            if self._collecting:
                self._collecting.cancel()
            self._collecting = asyncio.get_running_loop().call_later(_RELEASE_SECONDS, gc.collect)
        self.pipelines = {pipeline.queue: pipeline for pipeline in self._catalog.open_versions()}
        self.refusals = {q: each for q, each in self.refusals.items() if q in self.pipelines}
        self.tend()

    async def start(self) -> None:
        """Returns when it is settled. Raises if no process could open any pipeline."""
        self._keeping = asyncio.create_task(self._keep())
        while not self.is_settled:
            await self.changed()
        if self.is_down:
            refusal = next(iter(self.refusals.values()))
            raise Error(f"a worker process cannot start: {refusal.message}")

    async def close(self) -> None:
        if self._keeping:
            self._keeping.cancel()
            self._keeping = None
        await asyncio.gather(*(keeper.close() for keeper in self._keepers))
        for memory in filter(None, self._caches.values()):
            memory.close()

    async def changed(self) -> None:
        """Waits for a process to become ready, idle or lost."""
        await self._changed.wait()

    def announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def discard(self, child: Child) -> None:
        """For one that has died at work."""
        for keeper in self._keepers:
            if child in keeper.slot.children:
                keeper.bury(child)
        self.tend()

    def new_child(self, pipelines: Sequence[Pipeline]) -> Child:
        for pipeline in pipelines:
            if pipeline not in self._caches:
                self._caches[pipeline] = cache_memory(pipeline)
        caches = {each.queue: it.fileno() for each in pipelines if (it := self._caches[each])}
        return Child(pipelines, caches, self.redis_url)

    def _why_unserved(self, queue: str) -> str | None:
        if queue not in self.pipelines:
            return "no longer has this version"
        if queue in self.refusals and not self.serves(queue):
            return f"could not be restarted ({self.refusals[queue].message})"
        return None

    async def _keep(self) -> None:
        while True:
            self.tend()
            await asyncio.sleep(TICK_SECONDS)

    def tend(self) -> None:
        if not self._keeping:
            return
        for pipeline in self._caches.keys() - self.pipelines.values():
            if memory := self._caches.pop(pipeline):
                memory.close()
        # A process that starts beside another takes memory too, so few do at a time.
        replacing = sum(keeper.is_replacing for keeper in self._keepers)
        for keeper in self._keepers:
            was_replacing = keeper.is_replacing
            keeper.tend(may_replace=was_replacing or replacing < max(self.size // 4, 2))
            replacing += keeper.is_replacing - was_replacing
        self.turns.deal()
        self.announce_change()
