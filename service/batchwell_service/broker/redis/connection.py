"""A connection to Redis that the event loop drives.

redis-py opens it, so that passwords, databases and TLS are as the URL says. Its own readers
would copy each frame several times, and a trip to a thread costs more than a command does.
"""

import asyncio
import ssl
from collections.abc import Sequence
from typing import Any

import hiredis
import numpy as np
import redis

from batchwell_service.base.processes import is_ready
from batchwell_service.broker.redis.failures import error_in_reply
from batchwell_service.broker.redis.link import socket_of

Words = tuple[str | bytes | int, ...]

_END = b"\r\n"
_READ_BYTES = 4096
_MAX_LINE = 64 << 10
_pack: Any = hiredis.pack_command


class LoopConnection:
    """It speaks RESP2, for one caller at a time. After any error it can only be closed."""

    def __init__(self, opened: Any) -> None:
        self._opened, self._socket = opened, socket_of(opened)
        self.patience: float | None = opened.socket_timeout  # for each wait
        self._socket.setblocking(False)
        self._unread = bytearray()
        self._spare = memoryview(bytearray(_READ_BYTES))

    async def exchange(self, commands: Sequence[Words], as_views: bool = False) -> list[Any]:
        unsent = memoryview(b"".join(map(_pack, commands)))
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                await self._until_ready(to_write=True)
            except ssl.SSLWantReadError:
                await self._until_ready()
        await self._until_ready()
        return [await self.reply(as_views) for _ in commands]

    async def reply(self, as_view: bool = False) -> Any:
        """With `as_view`, a string is a memoryview, which spares a copy."""
        while (end := self._unread.find(_END)) < 0:
            if len(self._unread) > _MAX_LINE:
                raise redis.InvalidResponse("its reply has no end")
            self._unread += self._spare[: await self._receive_into(self._spare)]
        kind, line = self._unread[:1], bytes(self._unread[1:end])
        del self._unread[: end + len(_END)]
        if kind == b"-":
            raise error_in_reply(line.decode(errors="replace"))
        if kind == b"+":
            return line
        number = int(line)
        if kind == b":":
            return number
        if number < 0:
            return None
        if kind == b"*":
            return [await self.reply() for _ in range(number)]
        string = await self._string(number)
        return string if as_view else bytes(string)

    def close(self) -> None:
        self._opened.disconnect()

    async def _string(self, size: int) -> memoryview:
        whole = np.empty(size + len(_END), np.uint8).data  # a bytearray would be cleared first
        filled = min(len(whole), len(self._unread))
        whole[:filled] = self._unread[:filled]
        del self._unread[:filled]
        while filled < len(whole):
            filled += await self._receive_into(whole[filled:])
        return whole[:size]

    async def _receive_into(self, target: memoryview) -> int:
        while True:
            try:
                count: int = self._socket.recv_into(target)
            except (BlockingIOError, ssl.SSLWantReadError):
                await self._until_ready()
            except ssl.SSLWantWriteError:
                await self._until_ready(to_write=True)
            else:
                if not count:
                    raise redis.ConnectionError("it hung up")
                return count

    async def _until_ready(self, to_write: bool = False) -> None:
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        woken: asyncio.Future[bool] = loop.create_future()

        def settle(outcome: bool) -> None:
            if not woken.done():
                woken.set_result(outcome)

        (loop.add_writer if to_write else loop.add_reader)(descriptor, settle, True)
        timer = self.patience and loop.call_later(self.patience, settle, False)
        try:
            # In a process that was suspended, the timer comes first even if Redis has answered.
            if not await woken and not is_ready(self._socket, 0, to_write):
                raise redis.TimeoutError("it does not answer")
        finally:
            (loop.remove_writer if to_write else loop.remove_reader)(descriptor)
            if timer:
                timer.cancel()
