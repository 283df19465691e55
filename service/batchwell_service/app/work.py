"""The `worker` command's process: a supervisor of worker processes, fed by Redis."""

import asyncio
import contextlib
import logging
import socket
from pathlib import Path

from batchwell_service.app import lifecycle
from batchwell_service.app.reloading import Reloader
from batchwell_service.base.threads import on_daemon_thread
from batchwell_service.pipeline.catalog import Catalog, Entries
from batchwell_service.worker.pool import Pool
from batchwell_service.worker.probes import Probes
from batchwell_service.worker.redis_worker import RedisWorker
from batchwell_service.worker.runner import Runner

log = logging.getLogger("batchwell")


async def work(
    file: Path,
    entries: Entries,
    cache_dir: Path,
    size: int,
    url: str,
    probe_socket: socket.socket | None = None,
    index_store: str | None = None,
) -> None:
    signals, probes = lifecycle.Signals(), Probes(url)
    catalog = Catalog(file, cache_dir, index_store=index_store)
    runner = Runner(pool := Pool(catalog, size, url))
    worker: RedisWorker | None = None

    async def run() -> None:
        nonlocal worker
        await on_daemon_thread(lifecycle.await_redis, url)
        reloader = Reloader(runner.id, catalog, pool, None, url)
        stack.push_async_callback(reloader.close)
        await reloader.open_first(entries)
        stack.push_async_callback((worker := RedisWorker(runner, url)).close)
        await worker.start()
        signals.on_hangup(reloader.ask)
        reloader.start()
        await lifecycle.open_the_rest(catalog, pool)
        probes.why_not_working = worker.why_not_working
        log.info("ready with %d workers", size)
        await asyncio.Event().wait()

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(catalog.close)
        async with probes.answering(probe_socket) if probe_socket else contextlib.nullcontext():
            await signals.until_stopped(run())
            probes.why_not_working = lambda: "the worker is shutting down"
            if worker:
                await signals.drain(worker.drain)
