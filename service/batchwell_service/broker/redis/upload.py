"""Stores an attempt's frames in Redis, with calls that block."""

import contextlib
import ssl
import time
from collections.abc import Callable, Iterable
from typing import Any

from batchwell.wire.errors import Unavailable
from batchwell.wire.frames import Parts
from batchwell_service.base.gathering import write_all
from batchwell_service.broker.base import BrokerFull
from batchwell_service.broker.redis.failures import RedisSilent
from batchwell_service.broker.redis.keys import TTL_MS, frame_key
from batchwell_service.broker.redis.link import RedisLink, socket_of
from batchwell_service.broker.task import Task

_PAUSES_WHEN_FULL = (0.02, 0.05, 0.1, 0.2)
_EXPIRY = b"\r\n$2\r\nPX\r\n$%d\r\n%d\r\n" % (len(str(TTL_MS)), TTL_MS)


class Uploader:
    def __init__(self, link: RedisLink) -> None:
        self.link = link

    def put(self, task: Task, attempt: str, frames: Callable[[], Iterable[Parts]]) -> None:
        """Stores all frames, or none if Redis stays full. `frames` may be called more than once."""
        try:
            return self.put_in_bulk(task, attempt, frames())
        except Unavailable as error:
            if isinstance(error, RedisSilent) and not self.link.is_cluster:  # which may fail over
                raise
        keys = [frame_key(task.id, attempt, number) for number, _ in enumerate(frames())]
        try:
            for key, frame in zip(keys, frames(), strict=True):
                self._put_patiently(key, b"".join(frame))
        except BrokerFull:
            with contextlib.suppress(Unavailable), self.link.client() as client:
                client.delete(*keys)
            raise

    def put_in_bulk(self, task: Task, attempt: str, frames: Iterable[Parts]) -> None:
        """In one round trip, and without redis-py's copies. It follows no redirection."""
        with self.link.explaining():
            pool = self.link.pool_of(frame_key(task.id, attempt, 0))
            connection = pool.get_connection()
            try:
                for _ in range(_send(connection, task, attempt, frames)):
                    connection.read_response()
            except BaseException:
                connection.disconnect()  # replies may be left unread
                raise
            finally:
                pool.release(connection)

    def _put_patiently(self, key: str, frame: bytes) -> None:
        for pause in _PAUSES_WHEN_FULL:
            with contextlib.suppress(BrokerFull):
                return self._set(key, frame)
            time.sleep(pause)
        return self._set(key, frame)

    def _set(self, key: str, frame: bytes) -> None:
        with self.link.client() as client:
            client.execute_command("SET", key, frame, "PX", TTL_MS)


def _send(connection: Any, task: Task, attempt: str, frames: Iterable[Parts]) -> int:
    count, link = 0, socket_of(connection)
    for frame in frames:
        key = frame_key(task.id, attempt, count).encode()
        head = b"*5\r\n$3\r\nSET\r\n$%d\r\n%s\r\n$%d\r\n" % (len(key), key, sum(map(len, frame)))
        if isinstance(link, ssl.SSLSocket):  # it has no sendmsg
            link.sendall(b"".join([head, *frame, _EXPIRY]))
        else:
            write_all([head, *frame, _EXPIRY], link.sendmsg)
        count += 1
    return count
