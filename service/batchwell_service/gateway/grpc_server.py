"""The gateway over gRPC."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from batchwell.wire import proto
from batchwell.wire.errors import Error, InvalidInput
from batchwell.wire.messages import MAX_REQUEST_BYTES, Request
from batchwell_service.gateway import parsing
from batchwell_service.gateway.access import Access
from batchwell_service.gateway.core import MAX_STREAMS, Gateway

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # A fixed window for requests. Estimating one takes pings, which would wait behind the
    # batches of a slow trainer, and time out.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    # Past 1,000 calls that wait to be taken up, it would cancel some, as when a large job starts.
    ("grpc.server.max_pending_requests", 2 * MAX_STREAMS),
    ("grpc.server.max_pending_requests_hard_limit", 4 * MAX_STREAMS),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


class GrpcServer:
    def __init__(self, gateway: Gateway, access: Access, port: int) -> None:
        self._gateway, self._access = gateway, access
        # gRPC shares by default, so a second gateway would silently take half the calls.
        sharing = ("grpc.so_reuseport", int(access.shares_ports))
        self._server = grpc.aio.server(options=[*_OPTIONS, sharing])
        methods = {
            "Describe": grpc.unary_unary_rpc_method_handler(self._describe),
            "Stream": grpc.unary_stream_rpc_method_handler(self._stream),
            "GetColumn": grpc.unary_unary_rpc_method_handler(self._column),
            "GetStatus": grpc.unary_unary_rpc_method_handler(self._status),
            "Report": grpc.unary_unary_rpc_method_handler(self._report),
            "Reload": grpc.unary_unary_rpc_method_handler(self._reload),
        }
        handler = grpc.method_handlers_generic_handler(proto.SERVICE, methods)
        self._server.add_generic_rpc_handlers([handler])
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [proto.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        self._reported: bool | None = None
        self.port = self._listen(port)

    async def start(self) -> None:
        await self.report_health()
        await self._server.start()

    async def report_health(self) -> None:
        ready = self._gateway.why_not_ready is None
        if ready != self._reported:
            self._reported, states = ready, health_pb2.HealthCheckResponse
            for service in ("", proto.SERVICE):
                await self._health.set(service, states.SERVING if ready else states.NOT_SERVING)

    async def close(self) -> None:
        await self._server.stop(0.5)

    def _listen(self, port: int) -> int:
        access = self._access
        if not access.shares_ports:
            access.bind(port, "--grpc-port").close()  # gRPC's own error would not name the cause
        try:
            if access.tls_cert and access.tls_key:
                pair = (access.tls_key.read_bytes(), access.tls_cert.read_bytes())
                credentials = grpc.ssl_server_credentials([pair])
                return int(self._server.add_secure_port(access.endpoint(port), credentials))
            return int(self._server.add_insecure_port(access.endpoint(port)))
        except RuntimeError:
            raise InvalidInput(
                f"cannot listen on port {port}; choose another --grpc-port"
            ) from None

    @contextlib.asynccontextmanager
    async def _admitted(self, context: Any) -> AsyncIterator[None]:
        """Checks the token, and turns a refusal into a status."""
        try:
            self._access.authorize(context.invocation_metadata() or ())
            yield
        except Error as error:
            status = grpc.StatusCode[proto.STATUS_OF_CODE[error.code]]
            await context.abort(status, str(error)[:1500], (proto.REFUSAL,))

    async def _describe(self, message: bytes, context: Any) -> bytes:
        async with self._admitted(context):
            description = await self._gateway.describe(await _read(message))
        return proto.pack_description(description)

    async def _column(self, message: bytes, context: Any) -> bytes:
        async with self._admitted(context):
            page = await self._gateway.column(await _read(message))
        return proto.pack_column(page)

    async def _status(self, _: bytes, context: Any) -> bytes:
        async with self._admitted(context):
            status = await self._gateway.whole_status()
        return proto.pack_status(status)

    async def _report(self, message: bytes, context: Any) -> bytes:
        async with self._admitted(context):
            self._gateway.report(parsing.report_from_proto(message))
        return b""

    async def _reload(self, message: bytes, context: Any) -> bytes:
        async with self._admitted(context):
            report = await self._gateway.reload(parsing.reload_id_from_proto(message))
        return proto.pack_status(report)

    async def _stream(self, message: bytes, context: Any) -> None:
        async with self._admitted(context):
            stream = await self._gateway.open(await _read(message))
        try:
            async with contextlib.aclosing(stream.frames()) as frames:
                async for frame in frames:
                    await context.write(proto.pack_frame(frame))
        except (grpc.aio.BaseError, grpc.aio.InternalError):
            pass  # the client has gone
        finally:
            stream.close()


async def _read(message: bytes) -> Request:
    return await asyncio.to_thread(parsing.request_from_proto, message)
