"""Reaches a gateway over gRPC."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc

from batchwell._errors import Error, InvalidInput
from batchwell._transport.base import Call
from batchwell._transport.grpc_direct import DirectCall
from batchwell._transport.grpc_status import error_of_status
from batchwell._transport.http2 import MAX_FRAME_BYTES, WINDOW_BYTES
from batchwell._wire import proto
from batchwell._wire.messages import REPORT_SECONDS, Description, Report, Request

_MAX_REPLY_BYTES = 64 << 20
_OPTIONS = [
    # A fixed window. gRPC's own estimate grows until a paused trainer buffers hundreds of MiB.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
    ("grpc.http2.max_frame_size", MAX_FRAME_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # A shared connection would bring its back-off, or its silence, to a new call.
    ("grpc.use_local_subchannel_pool", 1),
]
# Keeps a forked child from finalising calls whose sockets it shares with its parent.
_live_calls: set["GrpcCall"] = set()
_first_user: list[int] = []


class GrpcTransport:
    def __init__(self, address: str, token: str | None) -> None:
        _first_user[:] = _first_user or [os.getpid()]
        if _first_user != [os.getpid()]:
            raise Error(
                "gRPC cannot be used in a process forked from one that has used it; start "
                "processes with 'spawn', or give the gateway's http:// address"
            )
        self._address = address
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def describe(self, request: Request, patience: float) -> Description:
        return proto.unpack_description(
            self._ask("Describe", proto.pack_request(request), patience)
        )

    def status(self, patience: float) -> Any:
        return proto.unpack_status(self._ask("GetStatus", b"", patience))

    def open(self, request: Request, patience: float) -> Call:
        # With TLS grpcio is the better reader: Python's ssl takes the GIL for every 16 KB.
        if self._address.startswith("grpc://"):
            return DirectCall(self._address, self._metadata, request, patience)
        channel = self._channel(proto.MAX_FRAME_MESSAGE)
        stream = channel.unary_stream(f"/{proto.SERVICE}/Stream")
        messages = stream(proto.pack_request(request), metadata=self._metadata)
        return GrpcCall(self._address, channel, messages, self._metadata)

    def close(self) -> None:
        """Each call owns its channel."""

    def _ask(self, method: str, message: bytes, patience: float) -> bytes:
        with self._channel(_MAX_REPLY_BYTES) as channel:
            call = channel.unary_unary(f"/{proto.SERVICE}/{method}")
            try:
                return bytes(call(message, patience, metadata=self._metadata))
            except grpc.RpcError as error:
                raise _translate(error, self._address) from None

    def _channel(self, max_message: int) -> Any:
        url = urlsplit(self._address)
        options = [*_OPTIONS, ("grpc.max_receive_message_length", max_message)]
        if url.scheme == "grpc":
            return grpc.insecure_channel(url.netloc, options)
        authorities = os.environ.get("BATCHWELL_TLS_CA")
        try:
            roots = Path(authorities).read_bytes() if authorities else None
        except OSError as error:
            raise InvalidInput(f"BATCHWELL_TLS_CA names no readable file: {error}") from None
        return grpc.secure_channel(url.netloc, grpc.ssl_channel_credentials(roots), options)


class GrpcCall:
    def __init__(self, address: str, channel: Any, messages: Any, metadata: Any) -> None:
        self._address, self._channel, self._messages = address, channel, messages
        self._metadata = metadata
        _live_calls.add(self)

    def frames(self) -> Iterator[memoryview]:
        try:
            yield from map(proto.unpack_frame, self._messages)
        except grpc.RpcError as error:
            raise _translate(error, self._address) from None
        finally:
            self._channel.close()

    def report(self, report: Report) -> None:
        # On the stream's own connection, which a load balancer has tied to the right gateway.
        call = self._channel.unary_unary(f"/{proto.SERVICE}/Report")
        try:
            call(proto.pack_report(report), REPORT_SECONDS, metadata=self._metadata)
        except grpc.RpcError as error:
            raise _translate(error, self._address) from None

    def abort(self) -> None:
        self._messages.cancel()
        _live_calls.discard(self)


def _translate(error: Any, address: str) -> Error:
    is_refusal = proto.REFUSAL in (error.trailing_metadata() or ())
    return error_of_status(address, error.code().name, error.details() or "", is_refusal)
