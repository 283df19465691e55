"""The broker for one machine: a queue in the gateway, frames in shared memory."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from batchwell.wire.frames import Buffer
from batchwell_service.broker.base import Pending, Survey, WorkerInfo
from batchwell_service.broker.shelf import Shelf, Stored
from batchwell_service.broker.task import Failure, Manifest, Result, Task


class Runner(Protocol):
    """The worker processes that make the batches."""

    async def start(self) -> None: ...
    async def room(self) -> int: ...
    def launch(self, work: Coroutine[Any, Any, None]) -> None: ...
    async def run(self, task: Task, fresh_file: Callable[[], int], /) -> Result: ...
    def info(self) -> WorkerInfo: ...
    async def close(self) -> None: ...


@dataclass
class _Entry:
    task: Task
    state: Result | Pending = Pending.QUEUED
    wanted: bool = True
    stored: Stored | None = None

    def free(self) -> None:
        if self.stored:
            self.stored.free()
            self.stored = None


class EmbeddedBroker:
    kind = "embedded"

    def __init__(self, runner: Runner, workers: int) -> None:
        self._runner = runner
        self._shelf = Shelf(most_idle=workers + 2)
        self._entries: dict[str, _Entry] = {}
        self._queue: dict[str, _Entry] = {}  # in order of arrival
        self._queued = asyncio.Event()
        self._dispatching: asyncio.Task[None] | None = None

    async def start(self, on_result: Callable[[str], None]) -> None:
        self._on_result = on_result
        self._dispatching = asyncio.create_task(self._dispatch())
        await self._runner.start()

    async def want(self, tasks: Sequence[Task]) -> list[Result | Pending]:
        for task in tasks:
            if task.id not in self._entries:
                self._entries[task.id] = self._queue[task.id] = _Entry(task)
                self._queued.set()
            self._entries[task.id].wanted = True
        return [self._entries[task.id].state for task in tasks]

    async def read(self, task: Task, manifest: Manifest, first: int) -> list[Buffer]:
        entry = self._entries.get(task.id)
        if not entry or entry.state != manifest or not entry.stored:
            return []
        return entry.stored.frames(first, manifest.frames - first)

    async def discard(self, task: Task, result: Result) -> None:
        if task.id in self._entries and self._entries[task.id].state == result:
            self._entries.pop(task.id).free()

    async def release(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if entry := self._entries.get(task.id):
                entry.wanted = False
                if entry.state is not Pending.RUNNING:
                    self._queue.pop(task.id, None)
                    self._entries.pop(task.id).free()

    async def survey(self) -> Survey:
        if not self._entries:
            self._shelf.clear()
        return Survey([self._runner.info()])

    async def close(self) -> None:
        if self._dispatching:
            self._dispatching.cancel()
        await self._runner.close()
        self._shelf.close()
        for entry in self._entries.values():
            entry.free()

    async def _dispatch(self) -> None:
        while await self._runner.room():
            if self._queue:
                entry = self._queue.pop(next(iter(self._queue)))
                entry.state = Pending.RUNNING
                self._runner.launch(self._make(entry))
            else:
                self._queued.clear()
                await self._queued.wait()

    async def _make(self, entry: _Entry) -> None:
        def fresh_file() -> int:
            entry.free()
            entry.stored = self._shelf.take()
            return entry.stored.descriptor

        try:
            result = await self._runner.run(entry.task, fresh_file)
            if entry.stored and isinstance(result, Manifest):
                entry.stored.finish(result.size)
            entry.state = result
        except OSError as error:
            entry.state = Failure("", "full", f"no shared memory for a batch: {error}")
        if entry.wanted:
            self._on_result(entry.task.id)
        else:
            self._entries.pop(entry.task.id).free()
