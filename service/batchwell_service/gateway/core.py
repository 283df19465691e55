"""The gateway behind every transport."""

import asyncio
import collections
import dataclasses
import functools
import importlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from batchwell.wire.errors import Error, Unavailable
from batchwell.wire.messages import Description, Report, Request
from batchwell_service.broker.base import Broker
from batchwell_service.gateway import status
from batchwell_service.gateway.contents import ContentLedger
from batchwell_service.gateway.epochs import EpochCache
from batchwell_service.gateway.lookahead import Lookahead
from batchwell_service.gateway.monitor import TICK_SECONDS, Monitor
from batchwell_service.gateway.requests import Resolved, resolve
from batchwell_service.gateway.schedule import Schedule
from batchwell_service.gateway.stream import Stream
from batchwell_service.gateway.tickets import Tickets
from batchwell_service.gateway.workforce import process_count
from batchwell_service.pipeline import Pipeline
from batchwell_service.pipeline.siblings import MOST_SIBLINGS

log = logging.getLogger("batchwell")

T = TypeVar("T")

DEFAULT_BUDGET = 512 << 20
LINGER_SECONDS = 5.0
STALL_SECONDS = 30.0  # longer than a client waits before it closes a paused stream itself
MAX_STREAMS = 4096


class Gateway:
    """It exists before its pipelines are open, so that it can answer probes during a long scan."""

    def __init__(
        self,
        budget: int = DEFAULT_BUDGET,
        linger: float = LINGER_SECONDS,
        stall: float = STALL_SECONDS,
    ) -> None:
        self.monitor = Monitor()
        self._budget, self._linger, self._stall = budget, linger, stall
        self._pipelines: dict[str, Pipeline] = {}
        self._streams: set[Stream] = set()
        self._ledgers: dict[str, ContentLedger] = collections.defaultdict(ContentLedger)
        self._epochs = EpochCache()
        self._tickets: Tickets | None = None
        self._not_serving: str | None = "the gateway is starting: it scans data and starts workers"
        self._watching: list[asyncio.Task[None]] = []
        self._previewing = asyncio.Lock()  # one at a time, so they take one worker at most

    @property
    def why_not_ready(self) -> str | None:
        return self._not_serving or self._serving().problem

    async def start(self, pipelines: Sequence[Pipeline], broker: Broker) -> None:
        self._pipelines = {pipeline.name: pipeline for pipeline in pipelines}
        self.monitor.watch({pipeline.name: pipeline.queue for pipeline in pipelines})
        self._tickets = tickets = Tickets(broker, self._budget, self._linger, self.monitor)
        self._lookahead = Lookahead(tickets)
        await tickets.start()
        watches = (self._end_stalled_streams(), self._take_readings(tickets))
        self._watching = [asyncio.create_task(watch) for watch in watches]
        self._not_serving = None

    def stop_serving(self) -> None:
        self._not_serving = "the gateway is shutting down"
        for stream in list(self._streams):
            stream.close(self._not_serving)

    async def close(self) -> None:
        self.stop_serving()
        for watch in self._watching:
            watch.cancel()
        if self._tickets:
            await self._tickets.close()

    async def describe(self, request: Request) -> Description:
        return await _off_the_loop((await self._resolve(request)).description)

    async def column(self, request: Request) -> bytes:
        return await _off_the_loop((await self._resolve(request)).column_page, request)

    async def open(self, request: Request) -> Stream:
        """The caller must close the stream."""
        resolved = await self._resolve(request)
        tickets = self._serving()
        if len(self._streams) >= MAX_STREAMS:
            raise Unavailable(f"the gateway has its limit of {MAX_STREAMS} streams; add a gateway")
        pipeline, variant, plan, plan_fingerprint = resolved
        if pipeline.origin is not pipeline:
            self._refuse_a_sibling_too_many(pipeline)
        request = dataclasses.replace(request, pipeline=pipeline.name)  # it may have named none
        order_epoch = functools.partial(self._epochs.get, plan_fingerprint)
        window = self._lookahead.open(Schedule(request, pipeline, variant, plan, order_epoch))
        ledger, trainer = self._ledgers[pipeline.queue], self.monitor.stream_opened(request)
        stream = Stream(
            request, resolved, window, self._lookahead, tickets, ledger, trainer, self._streams
        )
        self._streams.add(stream)
        return stream

    def pipelines(self) -> list[dict[str, Any]]:
        workers = self._serving().survey.workers
        return [
            {
                "name": pipeline.name,
                "rows": len(pipeline.default),
                "workers": process_count(workers, pipeline.queue),
                "meta": pipeline.meta(pipeline.default),
            }
            for pipeline in self._pipelines.values()
        ]

    def status(self) -> dict[str, Any]:
        streams = [stream.status() for stream in self._streams]
        standings = [status.Standing(p.name, p, p.queue[:8]) for p in self._pipelines.values()]
        return status.describe(standings, self._serving(), self.monitor, streams)

    def report(self, report: Report) -> None:
        self.monitor.receive(report)

    async def preview(self, pipeline: str, seed: int) -> dict[str, Any]:
        """One small batch, drawn. It is no stream, and counts in no rate or verdict."""
        # Its imaging libraries take long enough to import to hold the streams up.
        await asyncio.to_thread(importlib.import_module, "batchwell_service.gateway.preview")
        from batchwell_service.gateway import preview

        async with preview.deadline(), self._previewing:
            tickets = self._serving()
            schedule = await _off_the_loop(preview.schedule, self._pipelines, pipeline, seed)
            frames = await preview.fetch(schedule, self._pipelines[pipeline], tickets)
            return await _off_the_loop(preview.draw, self._pipelines[pipeline], frames)

    def _refuse_a_sibling_too_many(self, sibling: Pipeline) -> None:
        """Workers keep only so many datasets, and would make them again and again."""
        streamed = (stream.resolved.pipeline for stream in self._streams)
        others = {it.content for it in streamed if it.queue == sibling.queue and it.spec.arguments}
        if len(others - {sibling.content}) >= MOST_SIBLINGS:
            raise Unavailable(
                f"{sibling.name!r} is being streamed with its limit of {MOST_SIBLINGS} sets of "
                "arguments; close a loader that is no longer needed"
            )

    def _serving(self) -> Tickets:
        if self._not_serving or not self._tickets:
            raise Unavailable(self._not_serving)
        return self._tickets

    async def _resolve(self, request: Request) -> Resolved:
        self._serving()
        return await _off_the_loop(resolve, request, self._pipelines)

    async def _take_readings(self, tickets: Tickets) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.monitor.tick(tickets.survey.workers)

    async def _end_stalled_streams(self) -> None:
        while True:
            await asyncio.sleep(self._stall / 10)
            for stream in list(self._streams):
                if stream.blocked_since and time.monotonic() - stream.blocked_since > self._stall:
                    stream.close("the stream was ended because the trainer had stopped reading")


async def _off_the_loop(function: Callable[..., T], *arguments: Any) -> T:
    """A bug becomes an Error, since a client would take anything else for an outage and wait."""
    try:
        return await asyncio.to_thread(function, *arguments)
    except Error:
        raise
    except Exception as error:
        log.exception("a request failed")
        raise Error(f"the gateway failed: {error!r}; see its log") from error
