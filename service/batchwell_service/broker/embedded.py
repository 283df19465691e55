"""The broker for one machine: a queue in the gateway, frames in shared memory."""

import asyncio
import collections
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from batchwell.wire.frames import Buffer
from batchwell_service.broker.base import (
    GRACE_SECONDS,
    LANE_SECONDS,
    LANES,
    Pending,
    Survey,
    WorkerInfo,
)
from batchwell_service.broker.shelf import Shelf, Stored
from batchwell_service.broker.task import Failure, Manifest, Result, Task

_PROCESS_WAIT_SECONDS = 0.05
Lane = tuple[str, int]  # a queue, and a number


class Runner(Protocol):
    """The worker processes that make the batches."""

    id: str
    slowness: dict[str, float]

    async def start(self) -> None: ...
    async def room(self) -> int: ...
    def serves(self, queue: str) -> bool: ...
    def admitted(self, lanes: Iterable[Lane]) -> list[Lane]: ...
    def launch(
        self,
        task: Task,
        lane: Lane,
        finish: Callable[[Result | None], Awaitable[None]],
        fresh_file: Callable[[], int],
    ) -> None: ...
    def abandon(self, task: Task) -> None: ...
    def info(self) -> WorkerInfo: ...
    async def close(self) -> None: ...


@dataclass
class _Entry:
    task: Task
    lane: Lane
    state: Result | Pending = Pending.QUEUED
    wanted: bool = True
    stored: Stored | None = None

    def free(self) -> None:
        if self.stored:
            self.stored.free()
            self.stored = None


class EmbeddedBroker:
    kind, has_fallback = "embedded", False

    def __init__(self, runner: Runner, workers: int) -> None:
        self._runner, self._workers = runner, workers
        self._running = collections.Counter[Lane]()
        self._shelf = Shelf(most_idle=workers + 2)
        self._entries: dict[str, _Entry] = {}
        self._lanes: dict[Lane, dict[str, _Entry]] = {}  # each in order of arrival
        self._owners: dict[Lane, tuple[object, float]] = {}  # its job, and until when
        self._queued = asyncio.Event()
        self._dispatching: asyncio.Task[None] | None = None

    @property
    def has_queued(self) -> bool:
        return bool(self._lanes)

    async def start(self, on_result: Callable[[str], None]) -> None:
        self.open(on_result)
        await self._runner.start()

    def open(self, on_result: Callable[[str], None]) -> None:
        """In place of `start`, where another starts and ends the runner."""
        self._on_result = on_result
        self._dispatching = asyncio.create_task(self._dispatch())

    async def want(self, tasks: Sequence[Task]) -> list[Result | Pending]:
        return list(map(self.keep, tasks))

    def keep(self, task: Task, lane: Lane | None = None) -> Result | Pending:
        if not (entry := self._entries.get(task.id)):
            entry = self._entries[task.id] = _Entry(task, lane or self.lane_of(task))
            self._enqueue(entry)
        entry.wanted = True
        return entry.state

    def lane_of(self, task: Task) -> Lane:
        """Its job's own, if one is free. Few lanes keep the cost of choosing among them low."""
        lanes = [(task.queue, number) for number in range(LANES)]
        owners = {lane: self._owners.get(lane, (None, 0.0)) for lane in lanes}
        own = next((lane for lane in lanes if owners[lane][0] == task.job), None)
        unused = (lane for lane in lanes if lane not in self._lanes and not self._running[lane])
        if not (lane := own or min(unused, key=lambda lane: owners[lane][1], default=None)):
            return lanes[hash(task.job) % LANES]
        self._owners[lane] = task.job, time.monotonic() + LANE_SECONDS
        return lane

    def room_in(self, lane: Lane) -> int:
        """For how many more tasks that would begin within a batch's time. It may be negative."""
        share = max(self._workers // (len(self._lanes) + (lane not in self._lanes)), 1)
        idle = max(self._workers - self._running.total(), 0)
        return share + idle - len(self._lanes.get(lane, ()))

    def surplus(self, lane: Lane) -> list[Task]:
        """The queued tasks for which there is no such room, the oldest first."""
        newest = reversed(self._lanes.get(lane, {}).values())
        return [it.task for it in itertools.islice(newest, max(-self.room_in(lane), 0))][::-1]

    def has_process_for(self, task: Task) -> bool:
        return self._runner.serves(task.queue)

    def press(self, task: Task) -> None:
        """There are no other workers."""

    async def hurry(self, tasks: Sequence[Task]) -> None:
        """Another process of the same machine would be no quicker."""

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
            self.drop(task)

    def drop(self, task: Task) -> None:
        if entry := self._entries.get(task.id):
            entry.wanted = False
            if entry.state is Pending.RUNNING:
                loop = asyncio.get_running_loop()
                loop.call_later(GRACE_SECONDS, self._abandon_if_unwanted, entry)
            else:
                self._dequeue(entry)
                self._entries.pop(task.id).free()

    async def survey(self) -> Survey:
        self.tidy()
        return Survey([self._runner.info()])

    def tidy(self) -> None:
        now = time.monotonic()
        self._owners = {lane: owner for lane, owner in self._owners.items() if owner[1] > now}
        self._running = +self._running  # without the idle lanes, which each version would add to
        if not self._entries:
            self._shelf.clear()

    async def close(self) -> None:
        self.shut()
        await self._runner.close()
        for entry in self._entries.values():
            entry.free()

    def shut(self) -> None:
        """The counterpart of `open`. What a process still writes to is freed when it stops."""
        if self._dispatching:
            self._dispatching.cancel()
        self._shelf.close()
        for entry in list(self._entries.values()):
            self.drop(entry.task)

    def _enqueue(self, entry: _Entry) -> None:
        entry.state = Pending.QUEUED
        self._lanes.setdefault(entry.lane, {})[entry.task.id] = entry
        self._queued.set()

    def _dequeue(self, entry: _Entry) -> None:
        lane = self._lanes.get(entry.lane, {})
        if lane.pop(entry.task.id, None) and not lane:
            del self._lanes[entry.lane]

    def _abandon_if_unwanted(self, entry: _Entry) -> None:
        if not entry.wanted:
            self._runner.abandon(entry.task)

    async def _dispatch(self) -> None:
        while True:
            self._queued.clear()
            if not any(self._runner.serves(queue) for queue, _ in self._lanes):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PROCESS_WAIT_SECONDS if self._lanes else None):
                        await self._queued.wait()
                continue
            await self._runner.room()
            served = [lane for lane in self._lanes if self._runner.serves(lane[0])]
            for lane in self._runner.admitted(served)[:1]:
                self._launch(next(iter(self._lanes[lane].values())))

    def _launch(self, entry: _Entry) -> None:
        def fresh_file() -> int:
            entry.free()
            entry.stored = self._shelf.take()
            return entry.stored.descriptor

        async def finish(result: Result | None) -> None:
            self._running[entry.lane] -= 1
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
        self._running[entry.lane] += 1
        self._runner.launch(entry.task, entry.lane, finish, fresh_file)
