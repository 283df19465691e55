"""What `serve` and `worker` share: starting in order, and stopping on a signal."""

import asyncio
import concurrent.futures
import logging
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

from batchwell.wire.errors import Unavailable
from batchwell_service.pipeline import Blueprint, Pipeline

log = logging.getLogger("batchwell")

T = TypeVar("T")

DRAIN_SECONDS = 25.0  # within the 30 s that Kubernetes allows by default
_REDIS_PATIENCE_SECONDS = 8.0


class Signals:
    """SIGTERM lets tasks in hand finish. Ctrl-C, or a second signal, stops at once."""

    def __init__(self) -> None:
        self._stop, self._hurry = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._receive, number)

    def _receive(self, number: int) -> None:
        if number == signal.SIGINT or self._stop.is_set():
            self._hurry.set()
        self._stop.set()

    async def until_stopped(self, work: Coroutine[Any, Any, None]) -> None:
        await _race(work, self._stop)

    async def until_hurried(self, work: Coroutine[Any, Any, None]) -> None:
        await _race(work, self._hurry)


async def _race(work: Coroutine[Any, Any, None], event: asyncio.Event) -> None:
    working, waiting = asyncio.create_task(work), asyncio.create_task(event.wait())
    await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    working.cancel()
    waiting.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()


async def abandonable(function: Callable[[], T]) -> T:
    """Runs on a daemon thread, so that Ctrl-C need not wait for a long scan."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def open_pipelines(blueprints: Sequence[Blueprint], cache_dir: Path) -> list[Pipeline]:
    pipelines = []
    for blueprint in blueprints:
        pipelines.append(pipeline := Pipeline.open(blueprint, cache_dir))
        log.info("pipeline %r has %d rows", pipeline.name, len(pipeline.default))
        for notice in pipeline.notices():
            log.warning("pipeline %r: %s", pipeline.name, notice)
    return pipelines


def await_redis(url: str) -> None:
    """Allows for a Redis that is starting too, but not for a wrong address or a missing right."""
    from batchwell_service.broker.redis.failures import RedisRefused
    from batchwell_service.broker.redis.link import RedisLink
    from batchwell_service.broker.redis.rights import Rights

    link, deadline = RedisLink(url), time.monotonic() + _REDIS_PATIENCE_SECONDS
    while True:
        try:
            link.check()
            return Rights(link).check()
        except Unavailable as error:
            if isinstance(error, RedisRefused) or time.monotonic() > deadline:
                raise
        time.sleep(0.2)
