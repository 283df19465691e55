"""Keeps a number of worker processes alive, and lends them out."""

import asyncio
import collections
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence

from batchwell.wire.errors import Error
from batchwell_service.broker.task import Task
from batchwell_service.pipeline import Pipeline
from batchwell_service.pipeline.cache_memory import cache_memory
from batchwell_service.worker.child import TICK_SECONDS, Child, Death

log = logging.getLogger("batchwell")


class Pool:
    def __init__(self, pipelines: Sequence[Pipeline], size: int, redis_url: str | None) -> None:
        self.pipelines = {pipeline.queue: pipeline for pipeline in pipelines}
        memories = {queue: cache_memory(each) for queue, each in self.pipelines.items()}
        self._caches = {queue: memory for queue, memory in memories.items() if memory}
        self.size = size
        self.ready: set[Child] = set()
        self.restarts = 0
        self.draining = False
        self.trouble: str | None = None  # why the last process failed to start
        self._redis_url = redis_url
        self._idle: collections.deque[Child] = collections.deque()
        self._promised: set[Child] = set()
        self._changed = asyncio.Event()
        self._keepers: list[asyncio.Task[None]] = []
        self._has_started = False

    @property
    def is_down(self) -> bool:
        """No process is left, and the last try to start one failed."""
        return bool(self.trouble) and not self.ready

    async def start(self) -> None:
        """Returns when every process is ready. Raises if they cannot start."""
        self._keepers = [asyncio.create_task(self._keep_one()) for _ in range(self.size)]
        while len(self.ready) < self.size:
            await self.changed()
            for keeper in self._keepers:
                if keeper.done():
                    keeper.result()

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        for memory in self._caches.values():
            memory.close()

    async def changed(self) -> None:
        """Waits for a process to become ready, idle or lost."""
        await self._changed.wait()

    def announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def borrowed(self, hint: Task | None = None) -> AsyncIterator[Child]:
        """If all are busy, one is promised to this borrower, and gets the `hint`."""
        while not (child := await self._next_idle(hint)).is_alive:
            self.ready.discard(child)
        try:
            yield child
        except BaseException:
            self.ready.discard(child)
            child.kill()
            raise
        else:
            self._idle.append(child)
        finally:
            self.announce_change()

    async def _next_idle(self, hint: Task | None) -> Child:
        own = None
        try:
            while not (free := [c for c in self._idle if c is own or c not in self._promised]):
                if self.is_down:
                    raise Death(f"could not be restarted ({self.trouble})", from_outside=True)
                if own and own not in self.ready:
                    self._promised.discard(own)
                    own = None
                if not own and (own := next(iter(self.ready - self._promised), None)):
                    self._promised.add(own)
                    if hint:
                        own.hint(hint)
                await self.changed()
            child = own if own and own in free else free[0]
            self._idle.remove(child)
            return child
        finally:
            if own:
                self._promised.discard(own)
                self.announce_change()

    async def _keep_one(self) -> None:
        failures = 0
        while True:
            try:
                await self._live_once()
                failures = 0
            except (Error, Death, OSError) as error:
                if isinstance(error, Death) and error.from_outside and not failures:
                    failures = 1
                    continue
                how = f"a worker process {error.how}" if isinstance(error, Death) else str(error)
                if not self._has_started:
                    self.announce_change()
                    raise Error(how) from None
                failures, self.trouble = failures + 1, how
                log.error("%s", how)
                self.announce_change()
                await asyncio.sleep(min(0.25 * 2.0 ** min(failures, 8), 30))
            self.restarts += 1

    async def _live_once(self) -> None:
        caches = {queue: memory.fileno() for queue, memory in self._caches.items()}
        child = Child(list(self.pipelines.values()), caches, self._redis_url)
        try:
            await child.start()
            self._has_started, self.trouble = True, None
            self.ready.add(child)
            self._idle.append(child)
            self.announce_change()
            # While it is lent, the borrower finds out what became of it and discards it.
            while child in self.ready and (child.is_alive or child not in self._idle):
                await asyncio.sleep(TICK_SECONDS)
            if not self.draining:
                log.warning("worker process %d has ended; starting another", child.pid)
        finally:
            self.ready.discard(child)
            with contextlib.suppress(ValueError):
                self._idle.remove(child)
            await child.close()
