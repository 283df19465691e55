"""Runs the HTTP routes on uvicorn, inside the gateway's event loop."""

import asyncio
import contextlib
import socket
from collections.abc import Generator

import uvicorn

from batchwell_service.gateway.access import Access
from batchwell_service.gateway.core import Gateway
from batchwell_service.gateway.http_app import create_app
from batchwell_service.gateway.http_protocol import BoundedProtocol


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # they belong to the command


class HttpServer:
    def __init__(self, gateway: Gateway, access: Access, port: int) -> None:
        self._socket = access.bind(port, "--http-port")
        # Accepted sockets inherit it, so a vanished trainer's connection is freed in the end.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.port: int = self._socket.getsockname()[1]
        config = uvicorn.Config(
            create_app(gateway, access),
            http=BoundedProtocol,
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            ssl_certfile=access.tls_cert,
            ssl_keyfile=access.tls_key,
        )
        self._server = _Server(config)
        self._serving: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._server.serve([self._socket]))

    async def close(self) -> None:
        self._server.should_exit = True
        if self._serving:
            await asyncio.wait([self._serving], timeout=0.7)
            # A paused trainer would otherwise keep the server waiting.
            for connection in list(self._server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([self._serving], timeout=2)
