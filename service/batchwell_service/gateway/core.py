"""The gateway behind every transport."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from batchwell.wire.errors import InvalidInput, Unavailable
from batchwell.wire.messages import Description, Report, Request
from batchwell_service.broker.base import Broker, WorkerInfo
from batchwell_service.gateway import status
from batchwell_service.gateway.cohorts import Cohorts
from batchwell_service.gateway.contents import ContentLedger
from batchwell_service.gateway.crew_messages import Counts
from batchwell_service.gateway.epochs import EpochCache
from batchwell_service.gateway.lookahead import Lookahead, Window
from batchwell_service.gateway.monitor import TICK_SECONDS, Monitor
from batchwell_service.gateway.requests import Resolved, resolve_in
from batchwell_service.gateway.schedule import Schedule
from batchwell_service.gateway.stream import Stream
from batchwell_service.gateway.threads import RequestThreads
from batchwell_service.gateway.tickets import Tickets
from batchwell_service.gateway.versions import Versions
from batchwell_service.gateway.workforce import process_count
from batchwell_service.pipeline import Pipeline
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.pipeline.siblings import MOST_SIBLINGS

DEFAULT_BUDGET = 512 << 20
LINGER_SECONDS = 5.0
STALL_SECONDS = 30.0  # longer than a client waits before it closes a paused stream itself
MAX_STREAMS = 4096
_STARTING = "the gateway is starting: it scans data and starts workers"
_CLOSED = "the pipeline's version is no longer served here"


class Figures(NamedTuple):
    """Of all that is behind the ports."""

    status: dict[str, Any] | None  # None while nothing is served
    counts: Counts
    usage: dict[int, dict[str, float]]  # of each process, if there are several


class Gateway:
    """It exists before its pipelines are open, so that it can answer probes during a long scan."""

    def __init__(
        self,
        catalog: Catalog,
        budget: int = DEFAULT_BUDGET,
        linger: float = LINGER_SECONDS,
        stall: float = STALL_SECONDS,
    ) -> None:
        self.monitor, self.cohorts = Monitor(), Cohorts()
        self.versions = Versions(catalog, self.workers)
        self.processes = 1  # that share its ports and its limits
        self._created = time.time()
        self.is_scanning = False  # for the first time, while other pipelines may be served
        self.reloading: Callable[[str], Awaitable[dict[str, Any]]] | None = None
        self._catalog, self._budget, self._linger, self._stall = catalog, budget, linger, stall
        self._streams: set[Stream] = set()
        self._ledgers = weakref.WeakKeyDictionary[Pipeline, ContentLedger]()
        self._epochs, self._threads = EpochCache(), RequestThreads()
        self._tickets: Tickets | None = None
        self._not_serving: str | None = _STARTING
        self._watching: list[asyncio.Task[None]] = []
        self._previewing = asyncio.Lock()  # one at a time, so they take one worker at most

    @property
    def why_not_ready(self) -> str | None:
        return (
            self._not_serving
            or self._serving().standstill
            or (_STARTING if self.is_scanning else None)
        )

    def workers(self) -> list[WorkerInfo]:
        return self._tickets.survey.workers if self._tickets else []

    async def start(self, broker: Broker) -> None:
        self.monitor.start()
        self._tickets = tickets = Tickets(broker, self._budget, self._linger, self.monitor)
        self._lookahead = Lookahead(tickets)
        await tickets.start()
        self._tick()
        watches = (self._end_stalled_streams(), self._keep_ticking())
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
        self._threads.close()
        if self._tickets:
            await self._tickets.close()

    async def describe(self, request: Request) -> Description:
        pipeline = (resolved := await self._resolve(request)).pipeline
        description = await self._threads.run(pipeline.name, resolved.description)
        default = self.versions.default(self._catalog.listings[pipeline.name]) or pipeline
        return dataclasses.replace(description, newest_version=default.version)

    async def column(self, request: Request) -> bytes:
        resolved = await self._resolve(request)
        return await self._threads.run(resolved.pipeline.name, resolved.column_page, request)

    async def open(self, request: Request) -> Stream:
        """The caller must close the stream."""
        self._serving()
        resolved = await self._resolve(request)
        tickets = self._serving()
        if len(self._streams) * self.processes >= MAX_STREAMS:
            raise Unavailable(f"the gateway has its limit of {MAX_STREAMS} streams; add a gateway")
        pipeline, variant, plan, plan_fingerprint = resolved
        if pipeline.origin is not pipeline:
            self._refuse_a_sibling_too_many(pipeline)
        request = dataclasses.replace(request, pipeline=pipeline.name)  # it may have named none
        self.cohorts.admit(request, pipeline.version)
        order_epoch = functools.partial(self._epochs.get, plan_fingerprint)
        window = Window(Schedule(request, pipeline, variant, plan, order_epoch))
        ledger = self._ledgers.setdefault(pipeline, ContentLedger())
        trainer = self.monitor.stream_opened(request)
        stream = Stream(
            request, resolved, window, self._lookahead, tickets, ledger, trainer, self._streams
        )
        self._streams.add(stream)
        return stream

    def pipelines(self) -> list[dict[str, Any]]:
        workers = self._serving().survey.workers
        return [
            {
                "name": name,
                "version": pipeline and pipeline.version,
                "error": error,
                "rows": pipeline and len(pipeline.default),
                "workers": process_count(workers, pipeline.queue) if pipeline else 0,
                "meta": pipeline and pipeline.meta(pipeline.default),
            }
            for name, pipeline, error, *_ in self.versions.standings()
        ]

    def status(self) -> dict[str, Any]:
        tickets, streams = self._serving(), [stream.status() for stream in self._streams]
        return status.describe(self.versions.standings(), tickets, self.monitor, streams)

    def counts(self) -> Counts:
        totals = {name: dict(meter.totals) for name, meter in self.monitor.pipelines.items()}
        return Counts(self._created, totals, dict(self.monitor.retries))

    async def figures(self) -> Figures:
        with contextlib.suppress(Unavailable):
            return Figures(self.status(), self.counts(), {})
        return Figures(None, self.counts(), {})

    async def whole_status(self) -> dict[str, Any]:
        return (await self.figures()).status or self.status()  # which raises the reason

    async def reload(self, reload_id: str) -> dict[str, Any]:
        self._serving()
        if not (reload_id.isascii() and reload_id.isalnum() and len(reload_id) <= 64):
            raise InvalidInput("a reload's id must be 1 to 64 letters and digits, drawn at random")
        if not self.reloading:
            raise Unavailable(_STARTING)
        return await self.reloading(reload_id)

    def report(self, report: Report) -> None:
        self.monitor.receive(report)

    async def preview(self, name: str, seed: int) -> dict[str, Any]:
        """One small batch, drawn. It is no stream, and counts in no rate or verdict."""
        # Its imaging libraries take long enough to import to hold the streams up.
        await asyncio.to_thread(importlib.import_module, "batchwell_service.gateway.preview")
        from batchwell_service.gateway import preview

        async with preview.deadline(), self._previewing:
            tickets = self._serving()
            listing = self._catalog.listing(name)
            pipeline = self.versions.default(listing) or self._catalog.newest(listing)
            schedule = await self._threads.run(name, preview.schedule, pipeline, seed)
            frames = await preview.fetch(schedule, pipeline, tickets)
            return await self._threads.run(name, preview.draw, pipeline, frames)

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
        """Local mode describes without a broker."""
        if not self._catalog.listings:
            raise Unavailable(_STARTING)
        candidates = await self.versions.candidates(request)
        resolved = await self._threads.run(candidates[0].name, resolve_in, request, candidates)
        if not self.versions.is_open(resolved.pipeline):
            raise Unavailable(_CLOSED)
        self.versions.note_use(resolved.pipeline)
        return resolved

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._tick()
            self.monitor.tick(self.workers())

    def _tick(self) -> None:
        """A client opens a stream that is closed here again, and then hears the reason."""
        for stream in list(self._streams):
            is_open = self.versions.is_open(stream.resolved.pipeline)
            if not is_open or self.cohorts.is_refused(stream.request):
                stream.close(_CLOSED)
        self.versions.tick({stream.resolved.pipeline for stream in self._streams})
        self.monitor.watch(self.versions.queues())

    async def _end_stalled_streams(self) -> None:
        while True:
            await asyncio.sleep(self._stall / 10)
            for stream in list(self._streams):
                if stream.blocked_since and time.monotonic() - stream.blocked_since > self._stall:
                    stream.close("the stream was ended because the trainer had stopped reading")
