"""What `serve` and `worker` share: starting in order, and answering signals."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from batchwell.wire.errors import InvalidInput, Unavailable

if TYPE_CHECKING:  # the parent of several gateways stays small without them
    from batchwell_service.pipeline.catalog import Catalog, Entries
    from batchwell_service.worker.pool import Pool

log = logging.getLogger("batchwell")

DRAIN_SECONDS = 25.0  # within the 30 s that Kubernetes allows by default
_REDIS_PATIENCE_SECONDS = 8.0
# Pipelines that open within this of the first get their worker processes together.
GATHERING_SECONDS = 3.0
_POLL_SECONDS = 0.01


class Signals:
    """SIGTERM lets tasks in hand finish. Ctrl-C, or a second signal, stops at once.

    SIGHUP reloads.
    """

    def __init__(self) -> None:
        self._stop, self._hurry = asyncio.Event(), asyncio.Event()
        self._was_signalled = False
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._receive, number)
        self._early_hangup = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._early_hangup.set)

    def on_hangup(self, reload: Callable[[], None]) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
        if self._early_hangup.is_set():
            reload()

    def stop(self) -> None:
        self._stop.set()

    def _receive(self, number: int) -> None:
        if number == signal.SIGINT or self._was_signalled:
            self._hurry.set()
        self._was_signalled = True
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


async def open_first(catalog: "Catalog", entries: "Entries") -> None:
    """Returns once there is something to serve. Raises if every pipeline is broken."""
    catalog.load(entries)
    while catalog.scanning and not catalog.open_versions():
        await asyncio.sleep(_POLL_SECONDS)
    if loading := [each.loading for each in catalog.listings.values() if each.loading]:
        await asyncio.wait(loading, timeout=GATHERING_SECONDS)
    if not catalog.open_versions():
        raise InvalidInput("\n".join(each.error or "" for each in catalog.listings.values()))


async def open_the_rest(catalog: "Catalog", pool: "Pool | None") -> None:
    """Returns when each pipeline has been served once, or has failed."""
    while any(each.change == "scanning" for each in catalog.listings.values()) or (
        pool and not pool.is_settled
    ):
        await asyncio.sleep(5 * _POLL_SECONDS)
    for listing in catalog.listings.values():
        if listing.error and not listing.newest:
            log.error("%r is not served: %s", listing.name, listing.error)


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
