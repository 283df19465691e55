"""The `serve` command's process: a gateway, and its local workers."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from batchwell_service.app import lifecycle
from batchwell_service.broker.base import Broker
from batchwell_service.gateway.access import Access
from batchwell_service.gateway.core import Gateway
from batchwell_service.gateway.grpc_server import GrpcServer
from batchwell_service.gateway.http_server import HttpServer
from batchwell_service.pipeline import Blueprint
from batchwell_service.worker.embedded import embedded_broker

log = logging.getLogger("batchwell")


async def serve(
    blueprints: Sequence[Blueprint],
    cache_dir: Path,
    workers: int,
    url: str | None,
    lease: float,
    budget: int,
    access: Access,
    grpc_port: int,
    http_port: int,
) -> None:
    signals, gateway = lifecycle.Signals(), Gateway(budget)

    async def run() -> None:
        pipelines = await lifecycle.open_when_ready(
            blueprints, cache_dir, url, has_workers=workers > 0
        )
        broker: Broker
        if url:
            from batchwell_service.broker.redis.broker import RedisBroker
            from batchwell_service.worker.redis_worker import RedisWorker

            broker = RedisBroker(url, lease)
            if workers:  # they end last, since other gateways may be waiting for their tasks
                last.push_async_callback((worker := RedisWorker(pipelines, workers, url)).close)
                last.push_async_callback(signals.drain, worker.drain)
                await worker.start()
        else:
            broker = embedded_broker(pipelines, workers)
        await gateway.start(pipelines, broker)
        await grpc.report_health()
        secure = "s" if access.tls_cert else ""
        log.info(
            "ready at %s and %s, with %d local workers and the %s broker",
            f"grpc{secure}://{access.endpoint(grpc.port)}",
            f"http{secure}://{access.endpoint(http.port)}",
            workers,
            broker.kind,
        )
        while True:
            await asyncio.sleep(0.25)
            await grpc.report_health()

    async with contextlib.AsyncExitStack() as last, contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(gateway.close)
        http, grpc = HttpServer(gateway, access, http_port), GrpcServer(gateway, access, grpc_port)
        for server in (grpc, http):
            stack.push_async_callback(server.close)
            await server.start()
        stack.callback(gateway.stop_serving)
        await signals.until_stopped(run())
