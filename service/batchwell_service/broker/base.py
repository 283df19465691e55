"""What a gateway needs of a broker. Every call is idempotent, and may raise Unavailable."""

import enum
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from batchwell.wire.errors import Unavailable
from batchwell.wire.frames import Buffer
from batchwell_service.broker.task import Failure, Manifest, Result, Task

# For so long a task that nobody wants is still made, in case its trainer is only reconnecting.
GRACE_SECONDS = 0.5
# So many jobs of one queue are told apart. One that has been quiet this long gives up its lane.
LANES, LANE_SECONDS = 8, 6


class BrokerFull(Unavailable):
    """There is no room for a frame. The gateway answers by looking less far ahead."""


class Pending(enum.Enum):
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    REQUEUED = enum.auto()  # its worker has just been found dead


class Offer(msgspec.Struct):
    """A pipeline that a worker can serve."""

    name: str
    queue: str
    data: str
    processes: int = 0  # that have opened it
    refusal: Failure | None = None  # why none has


class Work(msgspec.Struct):
    """What a worker has done of late for a pipeline, under one set of overrides."""

    pipeline: str
    variant: str
    seconds: float = 0.0
    best: float | None = None  # the seconds for a sample in its quickest batch
    at_least: float | None = None  # the same so far, in long batches that are still being made


class Stall(msgspec.Struct):
    """A read that gets nowhere."""

    task: str
    pipeline: str
    variant: str
    row: int
    seconds: float


class WorkerInfo(msgspec.Struct):
    """One supervisor and its processes. A gateway names those of other releases too."""

    id: str
    version: str
    offers: list[Offer]
    pids: list[int]
    busy: int
    batches: int
    samples: int
    restarts: int
    problem: str | None = None  # why it takes no tasks
    work: list[Work] = []
    stalls: list[Stall] = []
    # By queue: how many times as long as the others it takes, where that is clearly more.
    slowness: dict[str, float] = {}

    def offer_of(self, queue: str) -> Offer | None:
        return next((offer for offer in self.offers if offer.queue == queue), None)

    def serves(self, queue: str) -> bool:
        offer = self.offer_of(queue)
        return bool(offer and not offer.refusal and not self.problem)


class Survey(msgspec.Struct):
    workers: list[WorkerInfo]
    capacity: int | None = None  # the bytes that may safely be stored, if the broker has a limit
    full: str | None = None  # set if it stores nothing just now


class Broker(Protocol):
    kind: str
    has_fallback: bool  # it goes on making batches while its store is down or full

    async def start(self, on_result: Callable[[str], None]) -> None:
        """`on_result` gets the id of a task to ask after, as it may have finished: only a hint."""

    async def want(self, tasks: Sequence[Task]) -> list[Result | Pending]:
        """Sees to it that each task is queued, running or done, and keeps what is done."""

    def has_process_for(self, task: Task) -> bool:
        """Whether one of the gateway's own could make it."""

    def press(self, task: Task) -> None:
        """A stream of this task's job is running low, so any worker's help is welcome."""

    async def hurry(self, tasks: Sequence[Task]) -> None:
        """Sees to it that a second worker makes these wanted tasks too. The first result wins."""

    async def read(self, task: Task, manifest: Manifest, first: int) -> list[Buffer]:
        """Some frames from number `first` on, or none if that one has been lost."""

    async def discard(self, task: Task, result: Result) -> None:
        """Drops this result, so that the next `want` has the task made again."""

    async def release(self, tasks: Sequence[Task]) -> None:
        """This gateway no longer wants the tasks."""

    async def survey(self) -> Survey: ...

    async def close(self) -> None: ...
