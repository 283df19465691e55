"""The `serve` command's process: a gateway, and its local workers."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from batchwell_service.app import lifecycle
from batchwell_service.broker.base import Broker
from batchwell_service.gateway.access import Access
from batchwell_service.gateway.core import Gateway
from batchwell_service.gateway.grpc_server import GrpcServer
from batchwell_service.gateway.http_server import HttpServer
from batchwell_service.pipeline import Blueprint
from batchwell_service.worker.embedded import embedded_broker

if TYPE_CHECKING:
    from batchwell_service.worker.redis_worker import RedisWorker

log = logging.getLogger("batchwell")


@dataclass
class Service:
    blueprints: Sequence[Blueprint]
    cache_dir: Path
    workers: int
    redis_url: str | None
    access: Access
    grpc_port: int
    http_port: int
    budget: int
    lease: float
    _redis_worker: "RedisWorker | None" = None

    async def run(self) -> None:
        signals = lifecycle.Signals()
        self._gateway = gateway = Gateway(self.budget)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._stop_workers, signals)
            stack.push_async_callback(gateway.close)
            self._http = HttpServer(gateway, self.access, self.http_port)
            self._grpc = GrpcServer(gateway, self.access, self.grpc_port)
            for server in (self._grpc, self._http):
                stack.push_async_callback(server.close)
                await server.start()
            stack.callback(gateway.stop_serving)
            await signals.until_stopped(self._serve())

    async def _serve(self) -> None:
        url = self.redis_url
        if url:
            await lifecycle.abandonable(lambda: lifecycle.await_redis(url))
        pipelines = await lifecycle.abandonable(
            lambda: lifecycle.open_pipelines(self.blueprints, self.cache_dir)
        )
        broker: Broker
        if url:
            from batchwell_service.broker.redis.broker import RedisBroker
            from batchwell_service.worker.redis_worker import RedisWorker

            broker = RedisBroker(url, self.lease)
            if self.workers:
                self._redis_worker = RedisWorker(pipelines, self.workers, url)
                await self._redis_worker.start()
        else:
            broker = embedded_broker(pipelines, self.workers)
        await self._gateway.start(pipelines, broker)
        await self._grpc.report_health()
        secure = "s" if self.access.tls_cert else ""
        log.info(
            "ready at %s and %s, with %d local workers and the %s broker",
            f"grpc{secure}://{self.access.endpoint(self._grpc.port)}",
            f"http{secure}://{self.access.endpoint(self._http.port)}",
            self.workers,
            broker.kind,
        )
        while True:
            await asyncio.sleep(0.25)
            await self._grpc.report_health()

    async def _stop_workers(self, signals: lifecycle.Signals) -> None:
        if self._redis_worker:  # other gateways may be waiting for their tasks
            await signals.until_hurried(self._redis_worker.drain(lifecycle.DRAIN_SECONDS))
            await self._redis_worker.close()
