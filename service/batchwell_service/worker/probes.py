"""A worker's /healthz and /readyz. Two fixed answers don't justify a web framework's memory."""

import asyncio
import contextlib
import json
import logging
import re
import socket
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus

from batchwell.wire.errors import Error
from batchwell_service.base.sites import Sites
from batchwell_service.broker.redis.link import RedisLink

log = logging.getLogger("batchwell")

_MAX_REQUEST_BYTES = 8192
_PATIENCE_SECONDS = 15.0
_STARTING = "the worker is starting: it scans data and starts processes"
_SITES = Sites(frozenset(), serves_network=True)


class Probes:
    """It answers on the supervisor's event loop, so a stuck supervisor fails its probes."""

    def __init__(self, redis_url: str) -> None:
        self.why_not_working: Callable[[], str | None] = lambda: _STARTING
        self._link = RedisLink(redis_url)

    @contextlib.asynccontextmanager
    async def answering(self, listener: socket.socket) -> AsyncIterator[None]:
        server = await asyncio.start_server(self._answer, sock=listener, limit=_MAX_REQUEST_BYTES)
        log.info("answering probes on port %d", listener.getsockname()[1])
        try:
            yield
        finally:
            server.close()
            self._link.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs a traceback for a handler that ends by being cancelled.
        ended = (OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                status, body = await self._route(await reader.readuntil(b"\r\n\r\n"))
            text = json.dumps(body)
            writer.write(
                f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
                f"content-length: {len(text)}\r\nconnection: close\r\n\r\n{text}".encode()
            )

    async def _route(self, request: bytes) -> tuple[HTTPStatus, object]:
        if not request.startswith((b"GET /healthz ", b"GET /readyz ")):
            message = "this is a worker, which answers only GET /healthz and GET /readyz"
            return HTTPStatus.NOT_FOUND, {"error": {"code": "not_found", "message": message}}
        if request.startswith(b"GET /readyz ") and (problem := await self._why_not_ready()):
            lines = re.findall(r"\r\n([^:\r]+):(.*?)(?=\r\n)", request.decode("latin-1"))
            may_know = _SITES.admits((name.lower(), value) for name, value in lines)
            message = problem if may_know else "the worker is not ready"
            refusal = {"error": {"code": "unavailable", "message": message}}
            return HTTPStatus.SERVICE_UNAVAILABLE, refusal
        return HTTPStatus.OK, {"status": "ok"}

    async def _why_not_ready(self) -> str | None:
        if not self.why_not_working():
            try:
                await self._link.call(self._link.check)
            except Error as error:
                return str(error)
        return self.why_not_working()
