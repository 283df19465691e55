"""Runs commands in Redis from the event loop. Each must bear being run twice."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import redis

from batchwell.wire.errors import Unavailable
from batchwell_service.broker.redis.connection import LoopConnection, Words
from batchwell_service.broker.redis.failures import RedisRefused
from batchwell_service.broker.redis.keys import PREFIX
from batchwell_service.broker.redis.link import RedisLink
from batchwell_service.broker.redis.rights import Rights

_MOST_IDLE = 16  # connections to one server


class Command(NamedTuple):
    key: str  # one of its keys, which says where it goes in a cluster
    words: Words


def script(source: str, keys: Sequence[str], *arguments: str | bytes | int) -> Command:
    # EVAL rather than EVALSHA: a restarted Redis has forgotten its scripts.
    return Command(keys[0], ("EVAL", source, len(keys), *keys, *arguments))


class Commands:
    def __init__(self, url: str) -> None:
        self.link = RedisLink(url)
        self.rights = Rights(self.link)
        self._idle: dict[str, list[LoopConnection]] = collections.defaultdict(list)
        self._most_idle = _MOST_IDLE

    async def run(self, command: Command) -> Any:
        return (await self.run_all([command]))[0]

    async def run_all(self, commands: Sequence[Command], as_views: bool = False) -> list[Any]:
        """In one round trip to each server. With `as_views`, a string may be a memoryview."""
        if not commands:
            return []
        try:
            return await self._route(commands, as_views)
        except RedisRefused:
            await self.check_rights()  # which names all that is missing, and remembers it
            raise

    async def run_in_order(self, commands: Sequence[Command]) -> list[Any]:
        if self.link.is_cluster:
            return [await self.run(command) for command in commands]
        return await self.run_all(commands)

    async def check_rights(self) -> None:
        await self.link.call(self.rights.check)

    async def raise_if_still_refused(self) -> None:
        """So that a refusal lasts until it is mended, and not until another command passes."""
        if self.rights.refusal:
            await self.check_rights()

    async def messages(self, channel: str) -> AsyncIterator[bytes]:
        """What is published there, until the connection fails. Any server of a cluster has it."""
        with contextlib.closing(await self._open(PREFIX)) as connection, self.link.explaining():
            # Nothing would ever come, if this user may listen but not publish.
            await connection.exchange([("PUBLISH", channel, ""), ("SUBSCRIBE", channel)])
            connection.patience = None
            while True:
                yield (await connection.reply())[2]

    def close(self) -> None:
        self._most_idle = 0
        for server in list(self._idle):
            self._close_idle(server)
        self.link.close()

    async def _route(self, commands: Sequence[Command], as_views: bool) -> list[Any]:
        try:
            servers = {self.link.server_of(command.key) for command in commands}
            if len(servers) == 1:
                return await self._exchange(servers.pop(), commands, as_views)
        except Unavailable:
            if not self.link.is_cluster:
                raise
        return await self.link.call(self._run_in_cluster, commands)

    async def _exchange(
        self, server: str, commands: Sequence[Command], as_views: bool
    ) -> list[Any]:
        with self.link.explaining():
            if self._idle[server]:
                with contextlib.suppress(redis.ConnectionError, OSError):  # it died idle
                    return await self._use(self._idle[server].pop(), server, commands, as_views)
            connection = await self._open(commands[0].key)
            return await self._use(connection, server, commands, as_views)

    async def _use(
        self, connection: LoopConnection, server: str, commands: Sequence[Command], as_views: bool
    ) -> list[Any]:
        try:
            replies = await connection.exchange([each.words for each in commands], as_views)
        except BaseException as error:
            connection.close()  # replies may be left unread
            if not isinstance(error, asyncio.CancelledError):
                self._close_idle(server)  # or each would fail in its turn
            raise
        if len(self._idle[server]) < self._most_idle:
            self._idle[server].append(connection)
        else:
            connection.close()
        return replies

    async def _open(self, key: str) -> LoopConnection:
        return LoopConnection(await self.link.call(self.link.open_connection, key))

    def _close_idle(self, server: str) -> None:
        for connection in self._idle.pop(server, ()):
            connection.close()

    def _run_in_cluster(self, commands: Sequence[Command]) -> list[Any]:
        """redis-py finds the servers, follows redirections, and learns of a failover."""
        with self.link.client() as client:
            if len(commands) == 1:
                return [client.execute_command(*commands[0].words)]
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command.words)
            return list(pipeline.execute())
