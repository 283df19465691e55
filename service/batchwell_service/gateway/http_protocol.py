"""uvicorn's fast HTTP parser, with the limits that it lacks."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10
UNREAD_SECONDS = 45.0  # by then the gateway has ended the stream


class BoundedProtocol(HttpToolsProtocol):
    _unfinished_bytes = 0
    _giving_up: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        """Headers are read before the token is checked, so anybody could fill the memory."""
        self._unfinished_bytes += len(data)
        super().data_received(data)
        if self._unfinished_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")

    def on_headers_complete(self) -> None:
        self._unfinished_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unfinished_bytes = 0
        super().on_body(body)

    def pause_writing(self) -> None:
        """A peer that is there but never reads would hold the unsent frames for ever."""
        super().pause_writing()
        self._giving_up = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        self._stop_timing()
        super().resume_writing()

    def eof_received(self) -> None:
        """The loop would first wait to send the rest, and until then the stream would stay."""
        if self.cycle and not self.cycle.response_complete:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timing()
        super().connection_lost(exc)

    def _stop_timing(self) -> None:
        if self._giving_up:
            self._giving_up.cancel()
            self._giving_up = None
