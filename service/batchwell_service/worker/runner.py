"""Runs tasks on a pool, and finds out which sample, if any, is killing its processes."""

import asyncio
import collections
import contextlib
import json
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, TypeVar

from batchwell import __version__
from batchwell.wire.errors import Changed, Error, Unavailable
from batchwell.wire.text import printable
from batchwell_service.broker.base import Offer, WorkerInfo
from batchwell_service.broker.task import Failure, Manifest, Result, Task
from batchwell_service.pipeline.opened import SIBLING, Pipeline
from batchwell_service.worker.child import Child, Death
from batchwell_service.worker.messages import Job, Paused, Sibling
from batchwell_service.worker.pool import Pool
from batchwell_service.worker.timesheet import Timesheet
from batchwell_service.worker.turns import SLICE_SECONDS, Abandoned, Turn

log = logging.getLogger("batchwell")

_MAX_UNEXPLAINED_DEATHS = 3
_PROBES = 2
_LOOKING_SECONDS = 0.1
_MOST_IN_HAND = 4  # times the capacity

Lane = TypeVar("Lane", bound=Hashable)


class Runner:
    def __init__(self, pool: Pool, is_in_trainer: bool = False) -> None:
        self.pool, self._is_in_trainer = pool, is_in_trainer
        self.id = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self.cluster_nodes: list[tuple[str, int]] = []
        self.slowness: dict[str, float] = {}  # by queue, beside the other workers
        self._running: dict[asyncio.Task[None], Turn] = {}
        self._awaiting_trials: set[Turn] = set()  # which need no process yet
        self._batches = self._samples = 0
        self._timesheet = Timesheet()
        self._hinted_queue: str | None = None  # the last batch's, if it wants hints

    @property
    def _capacity(self) -> int:
        """With slow reads, each process has a second task waiting, which it reads ahead for."""
        return len(self.pool.ready) * (2 if self._hinted_queue else 1) + len(self._awaiting_trials)

    async def start(self) -> None:
        await self.pool.start()

    def serves(self, queue: str) -> bool:
        return self.pool.serves(queue)

    async def room(self) -> int:
        """Waits for room, and says for how many tasks. Now and then it says 0: see `admitted`."""
        turns = self.pool.turns
        if self._capacity <= len(self._running):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    SLICE_SECONDS if turns.is_contended else _LOOKING_SECONDS
                ):
                    await self.pool.changed()
                    while self._capacity <= len(self._running) and not turns.is_contended:
                        await self.pool.changed()
        return max(self._capacity - len(self._running), 0)

    def has(self, task: Task) -> bool:
        return any(turn.task.id == task.id for turn in self._running.values())

    def admitted(self, lanes: Iterable[Lane]) -> list[Lane]:
        """Those that may send a task now, the neediest first.

        Without room, they are those to which a task in hand would have to give way.
        """
        turns, capacity = self.pool.turns, self._capacity
        turns.charge()
        if len(self._running) >= capacity:
            in_hand = collections.Counter(turn.lane for turn in self._running.values())
            if len(self._running) >= _MOST_IN_HAND * capacity:
                return []
            leader, most = max(in_hand, key=turns.use), max(capacity, 2)
            lanes = [it for it in lanes if in_hand[it] < most and turns.is_behind(it, leader)]
        return sorted(lanes, key=turns.use)

    def launch(
        self,
        task: Task,
        lane: Hashable,
        finish: Callable[[Result | None], Awaitable[None]],
        fresh_file: Callable[[], int] | None = None,
    ) -> None:
        """The task takes up room until `finish` has had its result, or None if it was abandoned.

        `fresh_file` gives each attempt a descriptor to write to; without it, Redis is used.
        """

        async def work() -> None:
            result = None
            try:
                with contextlib.suppress(Abandoned):
                    result = await self._run(turn, fresh_file)
            except OSError as error:
                result = Failure("", "full", f"no shared memory for a batch: {error}")
            except Exception:
                log.exception("a task failed in the supervisor")
            if isinstance(result, Failure) and not self._is_in_trainer:  # which would raise it
                log.warning("a batch failed: %s", result.message)
            await finish(result)

        turn, running = Turn(task, lane), asyncio.create_task(work())
        self._running[running] = turn
        running.add_done_callback(self._finished)

    def abandon(self, task: Task) -> None:
        """It stops after the sample that is being made."""
        for turn in self._running.values():
            if turn.task is task:
                self.pool.turns.abandon(turn)

    async def drain(self, seconds: float) -> None:
        self.pool.draining = True
        if self._running:
            await asyncio.wait(self._running, timeout=seconds)

    async def close(self) -> None:
        for running in self._running:
            running.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self.pool.close()

    def info(self, problem: str | None = None) -> WorkerInfo:
        return WorkerInfo(
            id=self.id,
            version=__version__,
            offers=list(map(self._offer, self.pool.pipelines.values())),
            pids=sorted(child.pid for child in self.pool.ready),
            busy=min(len(self._running), self.pool.size),
            batches=self._batches,
            samples=self._samples,
            restarts=self.pool.restarts,
            problem=problem,
            work=self._timesheet.work(),
            stalls=self._timesheet.stalls(),
            slowness=self.slowness,
        )

    def _offer(self, pipeline: Pipeline) -> Offer:
        processes = self.pool.processes_for(pipeline.queue)
        refusal = None if processes else self.pool.refusals.get(pipeline.queue)
        data = pipeline.source.index.content
        return Offer(pipeline.name, pipeline.queue, data, processes, refusal)

    async def _run(self, turn: Turn, fresh_file: Callable[[], int] | None) -> Result:
        task = turn.task
        try:
            pipeline = await self._pipeline_of(turn)
        except Error as error:
            code: Any = error.code
            return Failure("", code, printable(str(error)))
        condemned: list[tuple[int, int, str]] = []
        unexplained = 0
        while True:
            job = Job(task, secrets.token_hex(8), condemned, cluster_nodes=self.cluster_nodes)
            try:
                result = await self._attempt(
                    turn, pipeline, job, fresh_file() if fresh_file else None
                )
            except Death as death:
                place = _place(pipeline, task, death)
                log.warning("a worker process %s%s", death.how, place)
                if death.in_read:  # another machine may read it, so the task is given back
                    return Failure(job.attempt, "unavailable", f"a worker process {death.how}")
                if death.suspect and (
                    how := await self._fails_alone(turn, pipeline, death.suspect)
                ):
                    condemned.append((*death.suspect, f"its worker process {how}"))
                elif (unexplained := unexplained + 1) == _MAX_UNEXPLAINED_DEATHS:
                    message = (
                        f"a worker process {death.how}{place}, {unexplained} "
                        "times on one batch, and no single sample is the cause"
                    )
                    code = "unavailable" if death.from_outside else "failed"
                    return Failure(job.attempt, code, printable(message))
            else:
                wants_hints = isinstance(result, Manifest) and result.wants_hints
                self._hinted_queue = task.queue if wants_hints else None
                if isinstance(result, Manifest):
                    self._batches += 1
                    self._samples += len(task.rows)
                return result

    async def _pipeline_of(self, turn: Turn) -> Pipeline:
        """A sibling takes one trial on this machine, which all its processes share."""
        task = turn.task
        if not (pipeline := self.pool.pipelines.get(task.queue)):
            raise Unavailable("a worker no longer has this version")
        if SIBLING not in task.overrides or not (asked := json.loads(task.overrides).get(SIBLING)):
            return pipeline
        # Checked here too, or whoever can write to Redis could hand the factory anything.
        arguments, _ = pipeline.blueprint.arguments.divide(asked["arguments"], "a task's options")
        if not (opening := pipeline.siblings.opening(arguments)).done():
            self._awaiting_trials.add(turn)
            self.pool.announce_change()
            try:
                await asyncio.wrap_future(opening)
            finally:
                self._awaiting_trials.remove(turn)
        if (sibling := opening.result()).content != asked["content"]:
            raise Changed(
                f"with the options {arguments}, {self.id} has other data for {pipeline.name!r} "
                "than the gateway; give them the same data, and run `batchwell reload`"
            )
        return sibling

    async def _attempt(
        self, turn: Turn, pipeline: Pipeline, job: Job, descriptor: int | None
    ) -> Result:
        descriptors = [] if descriptor is None else [descriptor]
        job.has_file = bool(descriptors)
        if pipeline.origin is not pipeline:
            descriptors += [index.file.fileno() for index in pipeline.indexes]
            spec = pipeline.spec.model_dump_json()
            job.sibling = Sibling(spec, pipeline.content, len(pipeline.indexes))
        turn.slot, turn.child = None, None
        turn.wants_hint = job.task.queue == self._hinted_queue and not job.probe
        reply: Result | Paused | None = None
        try:
            while not isinstance(reply, Manifest | Failure):
                async with self.pool.turns.taken(turn) as child:
                    if not child.is_alive:
                        self.pool.discard(child)
                        continue
                    is_whole = not (reply or job.probe)
                    reply = await self._stretch(turn, child, pipeline, job, descriptors, is_whole)
            return reply
        finally:
            if turn.child and isinstance(reply, Paused):
                turn.child.forget([job.attempt])
            turn.child = None

    async def _stretch(
        self,
        turn: Turn,
        child: Child,
        pipeline: Pipeline,
        job: Job,
        descriptors: list[int],
        is_whole: bool,
    ) -> Result | Paused:
        try:
            with self._timesheet.entry(pipeline.name, job.task, child.activity) as entry:
                reply = await child.run(job, descriptors, pipeline.spec.entry.sample_timeout)
                entry.is_made = is_whole and isinstance(reply, Manifest)
                # A slow worker is outrun on every batch, and would never learn its pace.
                if is_whole and turn.is_abandoned and isinstance(reply, Paused):
                    entry.samples, entry.is_made = reply.samples, reply.samples > 1
                return reply
        except Death:
            self.pool.discard(child)
            raise

    async def _fails_alone(
        self, turn: Turn, pipeline: Pipeline, sample: tuple[int, int]
    ) -> str | None:
        """How the sample ends a process, if it does so every time that it is run alone."""
        how = None
        for _ in range(_PROBES):
            try:
                await self._attempt(turn, pipeline, Job(turn.task, "", probe=sample), None)
            except Death as death:
                if death.suspect != sample:
                    return None
                how = death.how
            else:
                return None
        return how

    def _finished(self, running: asyncio.Task[None]) -> None:
        del self._running[running]
        self.pool.announce_change()
        if not running.cancelled() and (error := running.exception()):
            log.error("a task failed in the supervisor", exc_info=error)


def _place(pipeline: Pipeline, task: Task, death: Death) -> str:
    if not death.suspect:
        return ""
    return f" at {pipeline.variant(json.loads(task.overrides)).row_name(death.suspect[0])!r}"
