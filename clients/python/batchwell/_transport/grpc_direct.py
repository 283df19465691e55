"""The gRPC stream without TLS, read into one buffer.

grpcio allocates and copies each message three times, which is half of a trainer's work.
"""

import contextlib
import socket
import struct
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

import grpc

from batchwell._errors import Error, WireError
from batchwell._transport.grpc_status import error_of_status
from batchwell._transport.http2 import Download, Ended, Headers
from batchwell._wire import proto
from batchwell._wire.messages import Report, Request

_PREFIX = struct.Struct(">BI")  # is compressed, length
_STATUS_OF_NUMBER = {str(status.value[0]): status.name for status in grpc.StatusCode}


class DirectCall:
    def __init__(self, address: str, metadata: Headers, request: Request, patience: float) -> None:
        self._address, self._metadata, self._url = address, metadata, urlsplit(address)
        with self._translating(), contextlib.ExitStack() as on_failure:
            link = socket.create_connection((self._url.hostname, self._url.port or 0), patience)
            self._socket = on_failure.enter_context(link)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            message = _prefixed(proto.pack_request(request))
            self._download = Download(link, self._headers("Stream"), message)
            link.settimeout(None)  # whoever waits for a silent call aborts it
            on_failure.pop_all()

    def frames(self) -> Iterator[memoryview]:
        prefix = memoryview(bytearray(_PREFIX.size))
        buffer = memoryview(bytearray(proto.MAX_FRAME_MESSAGE))
        with self._socket, self._translating():
            while True:
                self._download.read_into(prefix)
                is_compressed, size = _PREFIX.unpack(prefix)
                if is_compressed or size > len(buffer):
                    raise WireError(f"{self._address} sent what is not a Batchwell frame")
                self._download.read_into(buffer[:size])
                yield proto.unpack_frame(buffer[:size])

    def report(self, report: Report) -> None:
        # On the stream's own connection, which a load balancer has tied to the right gateway.
        with self._translating():
            self._download.post(self._headers("Report"), _prefixed(proto.pack_report(report)))

    def abort(self) -> None:
        # Unlike close(), this wakes the reader, and works while a forked child holds a copy.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _headers(self, method: str) -> Headers:
        return [
            (":method", "POST"),
            (":scheme", "http"),
            (":authority", self._url.netloc),
            (":path", f"/{proto.SERVICE}/{method}"),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            *self._metadata,
        ]

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise error_of_status(self._address, "UNAVAILABLE", str(error)) from None
        except Ended as end:
            raise self._explain(end.fields) from None

    def _explain(self, fields: dict[str, str]) -> Error:
        status = _STATUS_OF_NUMBER.get(fields.get("grpc-status", ""), "UNAVAILABLE")
        details = unquote(fields.get("grpc-message", "")) or "the stream has ended"
        return error_of_status(self._address, status, details, proto.REFUSAL in fields.items())


def _prefixed(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message)) + message
