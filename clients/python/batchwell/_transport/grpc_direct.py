"""The gRPC stream without TLS, read into one buffer.

grpcio allocates and copies each message three times, which is half of a trainer's work.
"""

import contextlib
import re
import socket
import struct
import threading
import zlib
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

import grpc

from batchwell._transport import failures
from batchwell._transport.dialing import dial
from batchwell._transport.grpc_status import error_of_status
from batchwell._transport.http2 import GREETING, Download, Ended, Headers
from batchwell.wire import proto
from batchwell.wire.errors import Error, WireError
from batchwell.wire.messages import Report, Request

_PREFIX = struct.Struct(">BI")  # is compressed, length
_FAILURE = re.compile("[3-5][0-9][0-9]")
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
_STATUS_OF_NUMBER = {str(status.value[0]): status.name for status in grpc.StatusCode}


class DirectCall:
    """It connects when its first frame is asked for, so that `abort` can end that wait too."""

    def __init__(
        self,
        address: str,
        metadata: Headers,
        request: Request,
        patience: float,
        ip: str | None = None,
    ) -> None:
        self._address, self._url = failures.shown(address, ip), urlsplit(address)
        self._metadata, self._host = metadata, ip or self._url.hostname
        self._message, self._patience = _prefixed(proto.pack_request(request)), patience
        self._aborted = threading.Event()
        self._download: Download | None = None

    def frames(self) -> Iterator[memoryview]:
        prefix = memoryview(bytearray(_PREFIX.size))
        buffer = memoryview(bytearray(proto.MAX_FRAME_MESSAGE))
        with self._translating(), self._dial() as link:
            self._download = download = Download(link, self._headers("Stream"), self._message)
            if self._aborted.is_set():
                download.abort()
            while True:
                download.read_into(prefix)
                is_compressed, size = _PREFIX.unpack(prefix)
                if is_compressed > 1 or size > len(buffer):
                    raise WireError(f"{self._address} sent what is not a Batchwell frame")
                download.read_into(buffer[:size])
                yield proto.unpack_frame(
                    _inflate(buffer[:size]) if is_compressed else buffer[:size]
                )

    def report(self, report: Report) -> None:
        # On the stream's own connection, which a load balancer has tied to the right gateway.
        with self._translating():
            if self._download:
                self._download.post(self._headers("Report"), _prefixed(proto.pack_report(report)))

    def abort(self) -> None:
        self._aborted.set()
        if self._download:
            self._download.abort()

    def _dial(self) -> socket.socket:
        return dial(self._host, self._url.port or 0, GREETING, self._patience, self._aborted)

    def _headers(self, method: str) -> Headers:
        return [
            (":method", "POST"),
            (":scheme", "http"),
            (":authority", self._url.netloc),
            (":path", f"/{proto.SERVICE}/{method}"),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            ("grpc-accept-encoding", "identity"),
            *self._metadata,
        ]

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise failures.unreachable(self._address, str(error)) from None
        except Ended as end:
            raise self._explain(end.fields) from None

    def _explain(self, fields: dict[str, str]) -> Error:
        is_refusal, sent = proto.REFUSAL in fields.items(), len(self._message)
        if "grpc-status" not in fields and _FAILURE.fullmatch(fields.get(":status", "")):
            return failures.of_http_status(self._address, int(fields[":status"]), sent)
        status = _STATUS_OF_NUMBER.get(fields.get("grpc-status", ""), "UNAVAILABLE")
        details = unquote(fields.get("grpc-message", "")) or "the stream has ended"
        return error_of_status(self._address, status, details, is_refusal, sent)


def _inflate(message: memoryview) -> bytes:
    """A proxy may compress unasked. What is cut off here fails the frame's own checks."""
    try:
        return zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(message, proto.MAX_FRAME_MESSAGE)
    except zlib.error:
        raise WireError("a gRPC message is compressed with neither gzip nor deflate") from None


def _prefixed(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message)) + message
