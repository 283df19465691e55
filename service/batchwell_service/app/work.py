"""The `worker` command's process: a supervisor of worker processes, fed by Redis."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Sequence
from pathlib import Path

from batchwell_service.app import lifecycle
from batchwell_service.pipeline import Blueprint
from batchwell_service.worker.probes import Probes
from batchwell_service.worker.redis_worker import RedisWorker

log = logging.getLogger("batchwell")


async def work(
    blueprints: Sequence[Blueprint],
    cache_dir: Path,
    size: int,
    url: str,
    probe_socket: socket.socket | None = None,
) -> None:
    signals, probes = lifecycle.Signals(), Probes(url)
    worker: RedisWorker | None = None

    async def run() -> None:
        nonlocal worker
        await lifecycle.abandonable(lambda: lifecycle.await_redis(url))
        pipelines = await lifecycle.abandonable(
            lambda: lifecycle.open_pipelines(blueprints, cache_dir)
        )
        worker = RedisWorker(pipelines, size, url)
        await worker.start()
        probes.why_not_working = worker.why_not_working
        log.info("ready with %d workers", size)
        await asyncio.Event().wait()

    try:
        async with probes.answering(probe_socket) if probe_socket else contextlib.nullcontext():
            await signals.until_stopped(run())
            probes.why_not_working = lambda: "the worker is shutting down"
            if worker:
                await signals.until_hurried(worker.drain(lifecycle.DRAIN_SECONDS))
    finally:
        if worker:
            await worker.close()
