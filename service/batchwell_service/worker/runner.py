"""Runs tasks on a pool, and finds out which sample, if any, is killing its processes."""

import asyncio
import json
import logging
import secrets
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from batchwell import __version__
from batchwell.wire.errors import Changed, Error
from batchwell.wire.text import printable
from batchwell_service.broker.base import Offer, WorkerInfo
from batchwell_service.broker.task import Failure, Manifest, Result, Task
from batchwell_service.pipeline.opened import SIBLING, Pipeline
from batchwell_service.worker.child import Death
from batchwell_service.worker.messages import Job, Sibling
from batchwell_service.worker.pool import Pool
from batchwell_service.worker.timesheet import Timesheet

log = logging.getLogger("batchwell")

_MAX_UNEXPLAINED_DEATHS = 3
_PROBES = 2


class Runner:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.id = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self.cluster_nodes: list[tuple[str, int]] = []
        self._running: set[asyncio.Task[None]] = set()
        self._batches = self._samples = 0
        self._timesheet = Timesheet()
        self._hinted_queue: str | None = None  # the last batch's, if it wants hints

    @property
    def _capacity(self) -> int:
        """With slow reads, each process has a second task waiting, which it reads ahead for."""
        return len(self.pool.ready) * (2 if self._hinted_queue else 1)

    async def start(self) -> None:
        await self.pool.start()

    async def room(self) -> int:
        """Waits until there is room for further tasks, and says for how many."""
        while (free := self._capacity - len(self._running)) <= 0:
            await self.pool.changed()
        return free

    def launch(self, work: Coroutine[Any, Any, None]) -> None:
        """Starts a coroutine that calls `run`. It takes up room until it ends."""
        running = asyncio.create_task(work)
        self._running.add(running)
        running.add_done_callback(self._finished)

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
            offers=[
                Offer(each.name, each.queue, each.source.index.content)
                for each in self.pool.pipelines.values()
            ],
            pids=sorted(child.pid for child in self.pool.ready),
            busy=min(len(self._running), self.pool.size),
            batches=self._batches,
            samples=self._samples,
            restarts=self.pool.restarts,
            problem=problem,
            work=self._timesheet.work(),
            stalls=self._timesheet.stalls(),
        )

    async def run(self, task: Task, fresh_file: Callable[[], int] | None = None) -> Result:
        """`fresh_file` gives each attempt a descriptor to write to; without it, Redis is used."""
        try:
            pipeline = await self._pipeline_of(task)
        except Error as error:
            code: Any = error.code
            return Failure("", code, printable(str(error)))
        condemned: list[tuple[int, int, str]] = []
        unexplained = 0
        while True:
            job = Job(task, secrets.token_hex(8), condemned, cluster_nodes=self.cluster_nodes)
            try:
                result = await self._attempt(pipeline, job, fresh_file() if fresh_file else None)
            except Death as death:
                place = _place(pipeline, task, death)
                log.warning("a worker process %s%s", death.how, place)
                if death.in_read:  # another machine may read it, so the task is given back
                    return Failure(job.attempt, "unavailable", f"a worker process {death.how}")
                if death.suspect and (
                    how := await self._fails_alone(pipeline, task, death.suspect)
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

    async def _pipeline_of(self, task: Task) -> Pipeline:
        """A sibling takes one trial on this machine, which all its processes share."""
        pipeline = self.pool.pipelines[task.queue]
        if SIBLING not in task.overrides or not (asked := json.loads(task.overrides).get(SIBLING)):
            return pipeline
        # Checked here too, or whoever can write to Redis could hand the factory anything.
        arguments, _ = pipeline.blueprint.arguments.divide(asked["arguments"], "a task's options")
        opening = pipeline.siblings.opening(arguments)
        sibling = opening.result() if opening.done() else await asyncio.wrap_future(opening)
        if sibling.content != asked["content"]:
            raise Changed(
                f"with the options {arguments}, {self.id} has other data for {pipeline.name!r} "
                "than the gateway; give them the same data, and restart them"
            )
        return sibling

    async def _attempt(self, pipeline: Pipeline, job: Job, descriptor: int | None) -> Result:
        descriptors = [] if descriptor is None else [descriptor]
        if pipeline.origin is not pipeline:
            descriptors += [index.file.fileno() for index in pipeline.indexes]
            spec = pipeline.spec.model_dump_json()
            job.sibling = Sibling(spec, pipeline.content, len(pipeline.indexes))
        hint = job.task if job.task.queue == self._hinted_queue and not job.probe else None
        async with self.pool.borrowed(hint) as child:
            with self._timesheet.entry(pipeline.name, job.task, child.activity) as entry:
                result = await child.run(job, descriptors, pipeline.spec.entry.sample_timeout)
                entry.is_made = isinstance(result, Manifest) and not job.probe
                return result

    async def _fails_alone(
        self, pipeline: Pipeline, task: Task, sample: tuple[int, int]
    ) -> str | None:
        """How the sample ends a process, if it does so every time that it is run alone."""
        how = None
        for _ in range(_PROBES):
            try:
                await self._attempt(pipeline, Job(task, "", probe=sample), None)
            except Death as death:
                if death.suspect != sample:
                    return None
                how = death.how
            else:
                return None
        return how

    def _finished(self, running: asyncio.Task[None]) -> None:
        self._running.discard(running)
        self.pool.announce_change()
        if not running.cancelled() and (error := running.exception()):
            log.error("a task failed in the supervisor", exc_info=error)


def _place(pipeline: Pipeline, task: Task, death: Death) -> str:
    if not death.suspect:
        return ""
    return f" at {pipeline.variant(json.loads(task.overrides)).row_name(death.suspect[0])!r}"
