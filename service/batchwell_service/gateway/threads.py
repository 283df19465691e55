"""Keeps requests off the event loop, and one pipeline's slow ones out of the others' way."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from batchwell.wire.errors import Error, Unavailable

log = logging.getLogger("batchwell")

T = TypeVar("T")

_THREADS_A_PIPELINE = 8


class RequestThreads:
    def __init__(self) -> None:
        self._pools: dict[str, ThreadPoolExecutor] = {}
        self._is_closed = False

    async def run(self, pipeline: str, function: Callable[..., T], *arguments: Any) -> T:
        """A bug becomes an Error, since a client would take anything else for an outage."""
        if self._is_closed:
            raise Unavailable("the gateway is shutting down")
        if pipeline not in self._pools:
            self._pools[pipeline] = ThreadPoolExecutor(_THREADS_A_PIPELINE, "batchwell-request")
        try:
            return await asyncio.wrap_future(self._pools[pipeline].submit(function, *arguments))
        except Error:
            raise
        except Exception as error:
            log.exception("a request failed")
            raise Error(f"the gateway failed: {error!r}; see its log") from error

    def close(self) -> None:
        self._is_closed = True
        for pool in self._pools.values():
            pool.shutdown(wait=False)
