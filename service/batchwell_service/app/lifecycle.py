"""What `serve` and `worker` share: starting in order, and stopping on a signal."""

import asyncio
import concurrent.futures
import logging
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

from batchwell.wire.errors import Unavailable
from batchwell_service.pipeline import Blueprint, Pipeline

log = logging.getLogger("batchwell")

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

    async def drain(self, within: Callable[[float], Coroutine[Any, Any, None]]) -> None:
        await _race(within(DRAIN_SECONDS), self._hurry)


async def _race(work: Coroutine[Any, Any, None], event: asyncio.Event) -> None:
    working, waiting = asyncio.create_task(work), asyncio.create_task(event.wait())
    await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    working.cancel()
    waiting.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()


async def open_when_ready(
    blueprints: Sequence[Blueprint],
    cache_dir: Path,
    redis_url: str | None,
    has_workers: bool = True,
) -> list[Pipeline]:
    """On a daemon thread, so that Ctrl-C need not wait for Redis or for a long scan."""
    future: concurrent.futures.Future[list[Pipeline]] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            if redis_url:
                await_redis(redis_url)
            future.set_result([_opened(each, cache_dir, has_workers) for each in blueprints])
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def _opened(blueprint: Blueprint, cache_dir: Path, has_workers: bool) -> Pipeline:
    pipeline = Pipeline.open(blueprint, cache_dir, has_workers)
    log.info("pipeline %r has %d rows", pipeline.name, len(pipeline.default))
    for notice in pipeline.notices():
        log.warning("pipeline %r: %s", pipeline.name, notice)
    return pipeline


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
