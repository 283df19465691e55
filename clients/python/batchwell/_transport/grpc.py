"""Reaches a gateway over gRPC."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import DecodeError

from batchwell._transport import failures
from batchwell._transport.base import Call
from batchwell._transport.grpc_direct import DirectCall
from batchwell._transport.grpc_status import error_of_status
from batchwell._transport.http2 import MAX_FRAME_BYTES, WINDOW_BYTES
from batchwell._transport.trust import grpc_roots
from batchwell.wire import proto
from batchwell.wire.errors import Error
from batchwell.wire.messages import REPORT_SECONDS, Description, Report, Request

T = TypeVar("T")

_MAX_REPLY_BYTES = 64 << 20
_OPTIONS: list[tuple[str, int | str]] = [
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
        self._address, self._url = address, urlsplit(address)
        self._ip: str | None = None
        self._roots = grpc_roots() if address.startswith("grpcs://") else None
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def at(self, ip: str) -> "GrpcTransport":
        pinned = copy.copy(self)
        pinned._ip = ip
        return pinned

    @property
    def _shown(self) -> str:
        return failures.shown(self._address, self._ip)

    def describe(self, request: Request, patience: float) -> Description:
        message = proto.pack_request(request)
        return self._ask("Describe", message, patience, proto.unpack_description)

    def column(self, request: Request, patience: float) -> bytes:
        return self._ask("GetColumn", proto.pack_request(request), patience, proto.unpack_column)

    def status(self, patience: float) -> Any:
        return self._ask("GetStatus", b"", patience, proto.unpack_status)

    def report(self, report: Report) -> None:
        self._ask("Report", proto.pack_report(report), REPORT_SECONDS, bytes)

    def reload(self, reload_id: str, patience: float) -> Any:
        message = proto.pb.ReloadRequest(id=reload_id).SerializeToString()
        return self._ask("Reload", message, patience, proto.unpack_status)

    def open(self, request: Request, patience: float) -> Call:
        request = dataclasses.replace(request, bears_quiet=True)  # no read here has a deadline
        # With TLS grpcio is the better reader: Python's ssl takes the GIL for every 16 KB.
        if self._address.startswith("grpc://"):
            return DirectCall(self._address, self._metadata, request, patience, self._ip)
        channel = self._channel(proto.MAX_FRAME_MESSAGE)
        return GrpcCall(self._shown, channel, proto.pack_request(request), self._metadata)

    def close(self) -> None:
        """Each call owns its channel."""

    def _ask(self, method: str, message: bytes, patience: float, unpack: Callable[[bytes], T]) -> T:
        with self._channel(_MAX_REPLY_BYTES) as channel:
            call = channel.unary_unary(f"/{proto.SERVICE}/{method}")
            try:
                return unpack(call(message, patience, metadata=self._metadata))
            except grpc.RpcError as error:
                raise _translate(error, self._shown, len(message)) from None
            except (DecodeError, ValueError):
                raise failures.not_a_gateway(self._shown, "another message") from None

    def _channel(self, max_message: int) -> Any:
        url, target, ip = self._url, self._url.netloc, self._ip
        options = [*_OPTIONS, ("grpc.max_receive_message_length", max_message)]
        if ip:
            target = f"ipv6:[{ip}]:{url.port}" if ":" in ip else f"ipv4:{ip}:{url.port}"
            options.append(("grpc.default_authority", url.netloc))  # which TLS checks
        if url.scheme == "grpc":
            return grpc.insecure_channel(target, options)
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(self._roots), options)


class GrpcCall:
    def __init__(self, address: str, channel: Any, request: bytes, metadata: Any) -> None:
        self._address, self._channel, self._sent = address, channel, len(request)
        self._metadata = metadata
        stream = channel.unary_stream(f"/{proto.SERVICE}/Stream")
        self._messages = stream(request, metadata=metadata)
        _live_calls.add(self)

    def frames(self) -> Iterator[memoryview]:
        try:
            yield from map(proto.unpack_frame, self._messages)
        except grpc.RpcError as error:
            raise _translate(error, self._address, self._sent) from None
        finally:
            self._channel.close()

    def report(self, report: Report) -> None:
        # On the stream's own connection, which a load balancer has tied to the right gateway.
        call = self._channel.unary_unary(f"/{proto.SERVICE}/Report")
        message = proto.pack_report(report)
        try:
            call(message, REPORT_SECONDS, metadata=self._metadata)
        except grpc.RpcError as error:
            raise _translate(error, self._address, len(message)) from None

    def abort(self) -> None:
        self._messages.cancel()
        _live_calls.discard(self)


def _translate(error: Any, address: str, sent: int) -> Error:
    is_refusal = proto.REFUSAL in (error.trailing_metadata() or ())
    return error_of_status(address, error.code().name, error.details() or "", is_refusal, sent)
