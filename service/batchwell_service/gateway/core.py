"""The gateway behind every transport."""

import asyncio
import collections
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from batchwell import __version__
from batchwell._errors import Error, Unavailable
from batchwell._wire.messages import Description, Request
from batchwell_service.broker.base import Broker
from batchwell_service.gateway.contents import ContentLedger
from batchwell_service.gateway.epochs import EpochCache
from batchwell_service.gateway.lookahead import Lookahead
from batchwell_service.gateway.metrics import Metrics
from batchwell_service.gateway.requests import Resolved, resolve
from batchwell_service.gateway.schedule import Schedule
from batchwell_service.gateway.stream import Stream
from batchwell_service.gateway.tickets import Tickets
from batchwell_service.gateway.workforce import process_count, serves, why_turned_away
from batchwell_service.pipeline import Pipeline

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
        self.metrics = Metrics()
        self._budget, self._linger, self._stall = budget, linger, stall
        self._pipelines: dict[str, Pipeline] = {}
        self._streams: set[Stream] = set()
        self._ledgers: dict[str, ContentLedger] = collections.defaultdict(ContentLedger)
        self._epochs = EpochCache()
        self._tickets: Tickets | None = None
        self._not_serving: str | None = "the gateway is starting: it scans data and starts workers"
        self._watching: asyncio.Task[None] | None = None

    @property
    def why_not_ready(self) -> str | None:
        return self._not_serving or self._serving().outage

    async def start(self, pipelines: Sequence[Pipeline], broker: Broker) -> None:
        self._pipelines = {pipeline.name: pipeline for pipeline in pipelines}
        self._tickets = tickets = Tickets(broker, self._budget, self._linger, self.metrics)
        self._lookahead = Lookahead(tickets)
        await tickets.start()
        self.metrics.streams.set_function(lambda: len(self._streams))
        self.metrics.backlog.set_function(lambda: tickets.backlog)
        self.metrics.held_bytes.set_function(lambda: tickets.held_bytes)
        self.metrics.budget_bytes.set_function(lambda: tickets.budget)
        self.metrics.workers.set_function(self._serving_processes)
        self._watching = asyncio.create_task(self._end_stalled_streams())
        self._not_serving = None

    def stop_serving(self) -> None:
        self._not_serving = "the gateway is shutting down"
        for stream in list(self._streams):
            stream.close(self._not_serving)

    async def close(self) -> None:
        self.stop_serving()
        if self._watching:
            self._watching.cancel()
        if self._tickets:
            await self._tickets.close()

    async def describe(self, request: Request) -> Description:
        return await _off_the_loop((await self._resolve(request)).description)

    async def open(self, request: Request) -> Stream:
        """The caller must close the stream."""
        resolved = await self._resolve(request)
        tickets = self._serving()
        if len(self._streams) >= MAX_STREAMS:
            raise Unavailable(f"the gateway has its limit of {MAX_STREAMS} streams; add a gateway")
        pipeline, variant, plan, plan_fingerprint = resolved
        order_epoch = functools.partial(self._epochs.get, plan_fingerprint)
        window = self._lookahead.open(Schedule(request, pipeline, variant, plan, order_epoch))
        ledger = self._ledgers[pipeline.queue]
        stream = Stream(
            request, resolved, window, self._lookahead, tickets, ledger, self.metrics, self._streams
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
        tickets, pipelines = self._serving(), self._pipelines.values()
        workers = []
        for worker in tickets.survey.workers:
            fields = msgspec.structs.asdict(worker)
            del fields["offers"]
            fields["serves"] = [each.name for each in pipelines if serves(worker, each.queue)]
            reasons = {each.name: why_turned_away(worker, each) for each in pipelines}
            fields["turned_away"] = {name: why for name, why in reasons.items() if why}
            workers.append(fields)
        return {
            "version": __version__,
            "broker": {"kind": tickets.broker.kind, "problem": tickets.outage},
            "held_bytes": tickets.held_bytes,
            "budget_bytes": tickets.budget,
            "backlog": tickets.backlog,
            "pipelines": [
                {key: value for key, value in each.items() if key != "meta"}
                for each in self.pipelines()
            ],
            "workers": workers,
            "streams": [stream.status() for stream in self._streams],
        }

    def _serving(self) -> Tickets:
        if self._not_serving or not self._tickets:
            raise Unavailable(self._not_serving)
        return self._tickets

    async def _resolve(self, request: Request) -> Resolved:
        self._serving()
        return await _off_the_loop(resolve, request, self._pipelines)

    def _serving_processes(self) -> int:
        return sum(
            len(worker.pids)
            for worker in (self._tickets.survey.workers if self._tickets else ())
            if any(serves(worker, pipeline.queue) for pipeline in self._pipelines.values())
        )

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
