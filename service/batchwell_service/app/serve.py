"""The `serve` command's process: a gateway, and its local workers."""

import asyncio
import contextlib
import itertools
import logging
from pathlib import Path

from batchwell_service.app import lifecycle
from batchwell_service.app.reloading import Reloader
from batchwell_service.app.tuning import give_back_free_memory
from batchwell_service.base.threads import on_daemon_thread
from batchwell_service.broker.base import Broker
from batchwell_service.broker.embedded import EmbeddedBroker
from batchwell_service.gateway.access import Access
from batchwell_service.gateway.core import Gateway
from batchwell_service.gateway.crew_member import CrewMember
from batchwell_service.gateway.crew_messages import Place
from batchwell_service.gateway.grpc_server import GrpcServer
from batchwell_service.gateway.http_server import HttpServer
from batchwell_service.pipeline.catalog import Catalog, Entries
from batchwell_service.worker.pool import Pool
from batchwell_service.worker.runner import Runner

log = logging.getLogger("batchwell")

# In seconds. Its own workers can go on without Redis, so waiting costs more than giving up does.
_REDIS_PATIENCE_WITH_WORKERS = 1.0
_TICKS_BETWEEN_TRIMS = 120


async def serve(
    file: Path,
    entries: Entries,
    cache_dir: Path,
    workers: int,
    url: str | None,
    lease: float,
    budget: int,
    access: Access,
    grpc_port: int,
    http_port: int,
    index_store: str | None = None,
    place: Place | None = None,
) -> None:
    if url and workers:
        from batchwell_service.broker.redis.address import with_patience

        url = with_patience(url, _REDIS_PATIENCE_WITH_WORKERS)
    signals, catalog = lifecycle.Signals(), Catalog(file, cache_dir, workers > 0, index_store)
    gateway = CrewMember(catalog, place, signals.stop) if place else Gateway(catalog, budget)
    runner = Runner(Pool(catalog, workers, url))
    pool = runner.pool if workers else None
    gateway.is_scanning = True

    async def start_broker() -> Broker:
        if not url:
            return EmbeddedBroker(runner, workers)
        from batchwell_service.broker.local_first import LocalFirstBroker
        from batchwell_service.broker.redis.broker import RedisBroker
        from batchwell_service.worker.redis_worker import RedisWorker

        if not workers:
            return RedisBroker(url, lease)
        broker = LocalFirstBroker(runner, workers, RedisBroker(url, lease))
        # The workers end last, since other gateways may be waiting for their tasks.
        last.push_async_callback((worker := RedisWorker(runner, url, broker)).close)
        last.push_async_callback(signals.drain, worker.drain)
        await worker.start()
        return broker

    async def run() -> None:
        if url:
            await on_daemon_thread(lifecycle.await_redis, url)
        reloader = Reloader(runner.id, catalog, pool, gateway, url)
        stack.push_async_callback(reloader.close)
        await reloader.open_first(entries)
        await gateway.start(broker := await start_broker())
        signals.on_hangup(reloader.ask)
        reloader.start()
        addresses = access.addresses(grpc.port, http.port)
        if scanning := catalog.scanning:
            log.info("serving at %s, while it scans %s", addresses, ", ".join(scanning))
        await lifecycle.open_the_rest(catalog, pool)
        gateway.is_scanning = False
        await grpc.report_health()
        if not place:  # else the parent says so, when all are
            ready = "ready at %s, with %d local workers and the %s broker"
            log.info(ready, addresses, workers, broker.kind)
        for tick in itertools.count(1):
            await asyncio.sleep(0.25)
            await grpc.report_health()
            if tick % _TICKS_BETWEEN_TRIMS == 0:
                await on_daemon_thread(give_back_free_memory)

    async with contextlib.AsyncExitStack() as last, contextlib.AsyncExitStack() as stack:
        stack.callback(catalog.close)
        stack.push_async_callback(gateway.close)
        http, grpc = HttpServer(gateway, access, http_port), GrpcServer(gateway, access, grpc_port)
        for server in (grpc, http):
            stack.push_async_callback(server.close)
            await server.start()
        stack.callback(gateway.stop_serving)
        await signals.until_stopped(run())
