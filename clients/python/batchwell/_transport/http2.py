"""An HTTP/2 connection without TLS, for one long download.

h2 speaks the protocol, but never sees the download's DATA frames, since it would copy them
several times. They go from the socket straight into the reader's buffer.
"""

import contextlib
import contextvars
import logging
import socket
import struct
import threading
from collections.abc import Iterator, Sequence

import h2.config
import h2.connection
import h2.events
import h2.exceptions
from h2.settings import SettingCodes

from batchwell._transport.dialing import NO_SIGNAL

Headers = Sequence[tuple[str, str]]

WINDOW_BYTES = 32 << 20  # all that a reader who has paused can have on its way
MAX_FRAME_BYTES = 2 << 20
_FRAME_HEADER = struct.Struct(">BHBBI")  # the length in two parts, type, flags, stream
_DATA, _GOAWAY, _WINDOW_UPDATE = 0, 7, 8
_END_STREAM, _PADDED = 0x1, 0x8
_DOWNLOAD = 1  # a client's first stream
_DEFAULT_WINDOW_BYTES = 65_535
_SPARE_BYTES = 64 << 10
_WAIT_FOR_ALL = getattr(socket, "MSG_WAITALL", 0)

# At DEBUG level hpack logs the encoded headers, and with them the token.
_is_speaking = contextvars.ContextVar("is_speaking", default=False)
logging.getLogger("hpack.hpack").addFilter(lambda _: not _is_speaking.get())


class Ended(Exception):
    """The reply is over. It has the reply's headers and trailers."""

    def __init__(self, fields: dict[str, str]) -> None:
        self.fields = fields


def _new_connection() -> h2.connection.H2Connection:
    connection = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding=None))
    connection.initiate_connection()
    connection.update_settings(
        {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
            SettingCodes.MAX_FRAME_SIZE: MAX_FRAME_BYTES,
        }
    )
    connection.increment_flow_control_window(WINDOW_BYTES - _DEFAULT_WINDOW_BYTES)
    return connection


GREETING = _new_connection().data_to_send()


class Download:
    """`link` has sent GREETING.

    Its methods raise OSError when the connection is lost or the other side breaks the rules.
    """

    def __init__(self, link: socket.socket, headers: Headers, body: bytes) -> None:
        self._socket = link
        link.setblocking(True)  # whoever waits for a silent download aborts it
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._spare = memoryview(bytearray(_SPARE_BYTES))
        self._unread = self._spare[:0]
        self._data_left = self._padding = self._uncredited = 0
        self._fields: dict[str, str] = {}
        self._has_ended = self._is_going_away = False
        self._unsent = memoryview(body)
        self._lock = threading.Lock()
        self._h2 = _new_connection()
        self._h2.clear_outbound_data_buffer()
        with self._speaking():
            self._h2.send_headers(_DOWNLOAD, headers)
            self._send_body()

    def read_into(self, target: memoryview) -> None:
        """Fills `target` with the reply's next bytes, or raises Ended."""
        while target:
            while not self._data_left:
                self._next_frame()
            count = min(len(target), self._data_left)
            self._receive_into(target[:count])
            self._data_left -= count
            target = target[count:]

    def post(self, headers: Headers, body: bytes) -> None:
        """Sends a small request beside the download, from any thread. Its reply is dropped."""
        with self._speaking():
            if self._is_going_away or len(body) > self._h2.outbound_flow_control_window:
                raise ConnectionError("the connection takes no further request now")
            stream = self._h2.get_next_available_stream_id()
            self._h2.send_headers(stream, headers)
            self._h2.send_data(stream, body, end_stream=True)

    def abort(self) -> None:
        # Unlike close(), this wakes the reader, and works while a forked child holds a copy.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _next_frame(self) -> None:
        if self._has_ended:
            raise Ended(self._fields)
        if self._padding:
            self._receive(self._padding)
            self._padding = 0
        header = self._receive(_FRAME_HEADER.size)
        high, low, kind, flags, stream = _FRAME_HEADER.unpack(header)
        if (size := high << 16 | low) > MAX_FRAME_BYTES:
            raise ConnectionError("the reply is not HTTP/2")
        if (kind, stream) == (_DATA, _DOWNLOAD):
            self._begin_data(size, flags)
        elif kind == _GOAWAY:  # h2 would close at once, but a proxy lets the download go on
            self._receive(size)
            self._is_going_away = True
        else:
            self._hand_to_h2(header + self._receive(size))

    def _begin_data(self, size: int, flags: int) -> None:
        self._data_left, self._has_ended = size, bool(flags & _END_STREAM)
        if flags & _PADDED:
            self._padding = self._receive(1)[0]
            self._data_left -= 1 + self._padding
            if self._data_left < 0:
                raise ConnectionError("a frame has more padding than bytes")
        self._uncredited += size
        if self._uncredited >= WINDOW_BYTES // 8:
            credit, self._uncredited = self._uncredited.to_bytes(4, "big"), 0
            updates = (
                _FRAME_HEADER.pack(0, len(credit), _WINDOW_UPDATE, 0, stream) + credit
                for stream in (0, _DOWNLOAD)
            )
            with self._lock:
                self._socket.sendall(b"".join(updates), NO_SIGNAL)

    def _hand_to_h2(self, frame: bytearray) -> None:
        with self._speaking():
            for event in self._h2.receive_data(bytes(frame)):
                if isinstance(event, h2.events.DataReceived):
                    self._h2.acknowledge_received_data(
                        event.flow_controlled_length, event.stream_id
                    )
                elif getattr(event, "stream_id", None) == _DOWNLOAD:
                    self._note(event)
            if self._unsent and not self._has_ended:
                self._send_body()

    def _note(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
            for name, value in event.headers:
                self._fields[name.decode("latin-1")] = value.decode("latin-1")
            if self._fields.get(":status") != "200":  # what follows is a proxy's page
                self._has_ended = True
        elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
            self._has_ended = True

    def _send_body(self) -> None:
        """As much as the other side has room for. It says when there is more."""
        while self._unsent and (room := self._h2.local_flow_control_window(_DOWNLOAD)) > 0:
            count = min(room, self._h2.max_outbound_frame_size)
            part, self._unsent = self._unsent[:count], self._unsent[count:]
            self._h2.send_data(_DOWNLOAD, bytes(part), end_stream=not self._unsent)

    @contextlib.contextmanager
    def _speaking(self) -> Iterator[None]:
        with self._lock:
            _is_speaking.set(True)
            try:
                yield
            except h2.exceptions.H2Error as error:
                raise ConnectionError(f"HTTP/2 failed: {error!r}") from None
            finally:
                _is_speaking.set(False)
            if output := self._h2.data_to_send():
                self._socket.sendall(output, NO_SIGNAL)

    def _receive(self, size: int) -> bytearray:
        data = bytearray(size)
        self._receive_into(memoryview(data))
        return data

    def _receive_into(self, target: memoryview) -> None:
        """Small reads take what follows too, since a proxy may send very small frames."""
        while target:
            if self._unread:
                count = min(len(target), len(self._unread))
                target[:count], self._unread = self._unread[:count], self._unread[count:]
            elif len(target) >= _SPARE_BYTES:
                count = self._recv(target, _WAIT_FOR_ALL)
            else:
                count, self._unread = 0, self._spare[: self._recv(self._spare, 0)]
            target = target[count:]

    def _recv(self, target: memoryview, flags: int) -> int:
        if count := self._socket.recv_into(target, 0, flags):
            return count
        raise ConnectionError("the connection was closed")
