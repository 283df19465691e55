"""The broker for one machine: a queue in the gateway, frames in shared memory."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from batchwell.wire.frames import Buffer
from batchwell_service.broker.base import GRACE_SECONDS, Pending, Survey, WorkerInfo
from batchwell_service.broker.shelf import Shelf, Stored
from batchwell_service.broker.task import Failure, Manifest, Result, Task

_PROCESS_WAIT_SECONDS = 0.05
_Job = tuple[str, str, int, int]


class Runner(Protocol):
    """The worker processes that make the batches."""

    async def start(self) -> None: ...
    async def room(self) -> int: ...
    def serves(self, queue: str) -> bool: ...
    def admitted(self, lanes: Iterable[_Job]) -> list[_Job]: ...
    def launch(
        self,
        task: Task,
        lane: _Job,
        finish: Callable[[Result | None], Awaitable[None]],
        fresh_file: Callable[[], int],
    ) -> None: ...
    def abandon(self, task: Task) -> None: ...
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
        self._lanes: dict[_Job, dict[str, _Entry]] = {}  # each in order of arrival
        self._queued = asyncio.Event()
        self._dispatching: asyncio.Task[None] | None = None

    async def start(self, on_result: Callable[[str], None]) -> None:
        self._on_result = on_result
        self._dispatching = asyncio.create_task(self._dispatch())
        await self._runner.start()

    async def want(self, tasks: Sequence[Task]) -> list[Result | Pending]:
        for task in tasks:
            if task.id not in self._entries:
                self._entries[task.id] = _Entry(task)
                self._enqueue(self._entries[task.id])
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
                if entry.state is Pending.RUNNING:
                    loop = asyncio.get_running_loop()
                    loop.call_later(GRACE_SECONDS, self._abandon_if_unwanted, entry)
                else:
                    self._dequeue(entry)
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

    def _enqueue(self, entry: _Entry) -> None:
        entry.state = Pending.QUEUED
        self._lanes.setdefault(entry.task.job, {})[entry.task.id] = entry
        self._queued.set()

    def _dequeue(self, entry: _Entry) -> None:
        lane = self._lanes.get(entry.task.job, {})
        if lane.pop(entry.task.id, None) and not lane:
            del self._lanes[entry.task.job]

    def _abandon_if_unwanted(self, entry: _Entry) -> None:
        if not entry.wanted:
            self._runner.abandon(entry.task)

    async def _dispatch(self) -> None:
        while True:
            self._queued.clear()
            if not any(self._runner.serves(job[0]) for job in self._lanes):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PROCESS_WAIT_SECONDS if self._lanes else None):
                        await self._queued.wait()
                continue
            await self._runner.room()
            served = [job for job in self._lanes if self._runner.serves(job[0])]
            for job in self._runner.admitted(served)[:1]:
                self._launch(next(iter(self._lanes[job].values())))

    def _launch(self, entry: _Entry) -> None:
        def fresh_file() -> int:
            entry.free()
            entry.stored = self._shelf.take()
            return entry.stored.descriptor

        async def finish(result: Result | None) -> None:
            try:
                if entry.stored and isinstance(result, Manifest):
                    entry.stored.finish(result.size)
            except OSError as error:
                result = Failure("", "full", f"no shared memory for a batch: {error}")
            if not entry.wanted:
                self._entries.pop(entry.task.id).free()
            elif result:
                entry.state = result
                self._on_result(entry.task.id)
            else:
                self._enqueue(entry)

        self._dequeue(entry)
        entry.state = Pending.RUNNING
        self._runner.launch(entry.task, entry.task.job, finish, fresh_file)
