"""A gateway's side of Redis."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Container, Sequence

from batchwell.wire.errors import Unavailable, WireError
from batchwell.wire.frames import Buffer, parse_frame
from batchwell_service.broker.base import BrokerFull, Pending, Survey, WorkerInfo
from batchwell_service.broker.redis.commands import Commands
from batchwell_service.broker.redis.failures import RedisRefused
from batchwell_service.broker.redis.keys import gateway_channel
from batchwell_service.broker.redis.queue import Line, TaskQueue
from batchwell_service.broker.redis.roster import Roster
from batchwell_service.broker.redis.store import FRAMES_A_READ, FrameStore, Maker
from batchwell_service.broker.redis.upload import Uploader
from batchwell_service.broker.task import Failure, Manifest, Result, Task

# Redis needs the rest for its buffers and for frames that are still being written.
_USABLE_SHARE_OF_MAXMEMORY = 0.5
# A stream has a further read under way for each such stretch of the way to Redis and back.
_SECONDS_A_READ, _MOST_READS_A_STREAM = 0.002, 4
_POLL_SECONDS, _POLLS_BETWEEN_SUBSCRIPTIONS = 0.05, 200


class RedisBroker:
    kind, has_fallback = "redis", False

    def __init__(self, url: str, lease_seconds: float) -> None:
        self._redis = Commands(url)
        self._store, self.queue = FrameStore(self._redis), TaskQueue(self._redis)
        self._roster = Roster(self._redis, "workers", WorkerInfo)
        self._lease_seconds, self._uploader = lease_seconds, Uploader(self._redis.link)
        self._channel = gateway_channel(secrets.token_hex(8))
        self._unfinished: set[str] | None = None  # kept only while there is no channel
        self._listening: asyncio.Task[None] | None = None
        self._reads_a_stream = _MOST_READS_A_STREAM

    async def start(self, on_result: Callable[[str], None]) -> None:
        self._listening = asyncio.create_task(self._listen(on_result))

    async def want(self, tasks: Sequence[Task]) -> list[Result | Pending]:
        return await self.queue_unclaimed(tasks, await self.hold(tasks))

    async def hold(
        self, tasks: Sequence[Task], will_make: Container[str] = ()
    ) -> list[Result | Maker]:
        """`will_make` has the ids of those that this gateway is ready to see to itself."""
        found = await self._store.hold(self._channel, tasks, will_make, self._lease_seconds / 2)
        if self._unfinished is not None:
            pairs = zip(tasks, found, strict=True)
            self._unfinished.update(task.id for task, it in pairs if isinstance(it, Maker))
        return found

    async def queue_unclaimed(
        self, tasks: Sequence[Task], found: Sequence[Result | Maker]
    ) -> list[Result | Pending]:
        pairs = list(zip(tasks, found, strict=True))
        pending = await self.ensure([task for task, it in pairs if it is Maker.ANY_WORKER])
        return [
            pending.get(task.id, Pending.QUEUED) if isinstance(it, Maker) else it
            for task, it in pairs
        ]

    async def ensure(self, tasks: Sequence[Task], line: Line = Line.MAIN) -> dict[str, Pending]:
        return await self.queue.ensure(tasks, line, self._lease_seconds) if tasks else {}

    def has_process_for(self, task: Task) -> bool:
        return False

    def press(self, task: Task) -> None:
        """Every task is open to all workers already."""

    async def hurry(self, tasks: Sequence[Task]) -> None:
        await self.ensure(tasks, Line.LATE)

    async def share(self, task: Task, result: Result, frames: Sequence[Buffer]) -> None:
        """Stores what was made here for the other gateways that want it, or why it cannot."""
        try:
            await self._redis.link.call(
                self._uploader.put, task, result.attempt, lambda: ([frame] for frame in frames)
            )
        except BrokerFull as error:
            result = Failure("", "full", str(error))
        await self._store.publish(task, result)

    async def read(self, task: Task, manifest: Manifest, first: int) -> list[Buffer]:
        numbers, whole = range(first, manifest.frames)[: FRAMES_A_READ * self._reads_a_stream], []
        frames = await self._store.get(task, manifest.attempt, numbers)
        # Checked here, or every client that opens again would get the same damaged frame.
        with contextlib.suppress(WireError):
            for frame in frames:
                parse_frame(frame or b"")
                whole.append(frame or b"")
        return whole

    async def discard(self, task: Task, result: Result) -> None:
        await self._store.discard(task, result)

    async def release(self, tasks: Sequence[Task]) -> None:
        places = self.queue.forget(tasks)
        orphans = {task.id for task in await self._store.release(self._channel, tasks)}
        await self.queue.withdraw([place for place in places if place[1] in orphans])

    async def survey(self) -> Survey:
        await self._redis.raise_if_still_refused()
        workers, limit, link = await self._roster.recent(), None, self._redis.link
        with contextlib.suppress(Unavailable):  # in a cluster, that node may be down
            limit = await link.call(link.memory_limit)
        survey = Survey(workers, int(limit * _USABLE_SHARE_OF_MAXMEMORY) if limit else None)
        asked = time.monotonic()
        try:
            await self._store.probe()
        except Unavailable as error:
            survey.full = str(error) if isinstance(error, BrokerFull) else None
        else:  # the quickest answer counts, since a busy gateway must not pass for a distant one
            reads = 1 + int((time.monotonic() - asked) / _SECONDS_A_READ)
            self._reads_a_stream = min(self._reads_a_stream, reads)
        return survey

    async def close(self) -> None:
        if self._listening:
            self._listening.cancel()
        self._redis.close()

    async def _listen(self, on_result: Callable[[str], None]) -> None:
        while True:
            try:
                async for message in self._redis.messages(self._channel):
                    on_result(message.decode(errors="replace"))
            except RedisRefused:
                with contextlib.suppress(Unavailable):
                    await self._redis.check_rights()  # which says so
                await self._poll(on_result)
            except Unavailable:
                await asyncio.sleep(0.2)

    async def _poll(self, on_result: Callable[[str], None]) -> None:
        """Without a channel, any unfinished task may have finished."""
        self._unfinished = set()
        for _ in range(_POLLS_BETWEEN_SUBSCRIPTIONS):
            await asyncio.sleep(_POLL_SECONDS)
            while self._unfinished:
                on_result(self._unfinished.pop())
        self._unfinished = None
