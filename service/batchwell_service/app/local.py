"""Local mode: the gateway's core on a thread of the trainer, with its own worker processes."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from batchwell.wire.errors import Unavailable
from batchwell.wire.frames import Buffer, is_followed
from batchwell.wire.messages import Description, Report, Request
from batchwell_service.app.tuning import cores_of_one_rank
from batchwell_service.base.machine import usable_cores
from batchwell_service.data.index_cache import default_cache_dir
from batchwell_service.gateway.core import DEFAULT_BUDGET, Gateway
from batchwell_service.gateway.stream import Stream
from batchwell_service.pipeline import Blueprint, Pipeline
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.pipeline.config import read_pipelines
from batchwell_service.worker.embedded import embedded_broker

T = TypeVar("T")

_BUDGET_A_WORKER = 64 << 20


class LocalTransport:
    def __init__(
        self, file: str, pipeline: str, workers: int | None, local_world_size: Callable[[int], int]
    ) -> None:
        (spec,) = read_pipelines(Path(file), only=pipeline)
        opened = Pipeline.open(Blueprint(spec), default_cache_dir())
        self._catalog = Catalog.of(opened)
        for notice in opened.caption_notices():
            logging.getLogger("batchwell").warning("pipeline %r: %s", pipeline, notice)
        self._workers, self._local_world_size = workers, local_world_size
        # There is no --budget here, so it grows with the machine. Nobody else could use a
        # delivered batch, so none lingers.
        budget = max(DEFAULT_BUDGET, (workers or usable_cores()) * _BUDGET_A_WORKER)
        self._gateway = Gateway(self._catalog, budget, linger=0)
        self._loop = asyncio.new_event_loop()
        self._starting: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._is_closed = False
        self._submitting = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="batchwell-local", daemon=True)
        self._thread.start()

    def describe(self, request: Request, patience: float) -> Description:
        return self.wait_for(self._gateway.describe(request))

    def column(self, request: Request, patience: float) -> bytes:
        return self.wait_for(self._gateway.column(request))

    def open(self, request: Request, patience: float) -> "LocalCall":
        return LocalCall(self, self.wait_for(self._open(request)))

    def status(self, patience: float) -> Any:
        return self.wait_for(_call(self._gateway.status))

    def report(self, report: Report) -> None:
        self.wait_for(_call(self._gateway.report, report))

    def close(self) -> None:
        with self._submitting:
            if not self._is_closed:
                self._is_closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        if not sys.is_finalizing():
            self._thread.join(10)

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        with contextlib.suppress(concurrent.futures.CancelledError):
            if future := self.submit(work):
                return future.result()
        raise Unavailable("the local workers have been stopped")

    def submit(self, work: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T] | None":
        with self._submitting:
            if not self._is_closed:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        return None

    async def _open(self, request: Request) -> Stream:
        if self._starting is None:  # only now, since len() and meta need no workers
            workers = self._workers or cores_of_one_rank(request.world_size, self._local_world_size)
            broker = embedded_broker(self._catalog, workers, is_in_trainer=True)
            self._starting = asyncio.create_task(self._gateway.start(broker))
        await asyncio.shield(self._starting)
        return await self._gateway.open(request)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._closing.wait()
        if self._starting:
            self._starting.cancel()
        await self._gateway.close()


class LocalCall:
    def __init__(self, transport: LocalTransport, stream: Stream) -> None:
        self._transport, self._stream = transport, stream
        self._pid = os.getpid()

    def frames(self) -> Iterator[Buffer]:
        frames = self._stream.frames()
        try:
            while some := self._transport.wait_for(_next_batch(frames)):
                while some:  # no reference stays here, so the batch's memory is free at its end
                    yield some.pop(0)
        finally:
            if os.getpid() == self._pid:
                self._transport.submit(_finish(frames))

    def report(self, report: Report) -> None:
        self._transport.report(report)

    def abort(self) -> None:
        self._transport.submit(_call(self._stream.close))


async def _call(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


async def _next_batch(frames: AsyncGenerator[Buffer, None]) -> list[Buffer]:
    """A batch's frames, or one of another kind: changing threads costs more than a frame does."""
    some = []
    async for frame in frames:
        some.append(frame)
        if not is_followed(frame):
            break
    return some


async def _finish(frames: AsyncGenerator[Buffer, None]) -> None:
    await frames.aclose()
