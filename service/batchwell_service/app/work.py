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
        pipelines = await lifecycle.open_when_ready(blueprints, cache_dir, url)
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
                await signals.drain(worker.drain)
    finally:
        if worker:
            await worker.close()
