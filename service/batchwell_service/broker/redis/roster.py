"""A list whose entries last while their owners renew them, such as that of all live workers."""

import contextlib
import time
from typing import Generic, Protocol, TypeVar

import msgspec

from batchwell_service.broker.redis.commands import Commands, script
from batchwell_service.broker.redis.keys import TTL_MS, roster_keys

_ABSENT_MS = 3000
_ENTRIES_A_SECOND = 50

# Redis's clock is used, so the machines' clocks need not agree.
_PRUNE = f"""
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('PEXPIRE', KEYS[1], {TTL_MS})
for _, id in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], 0, now - {_ABSENT_MS})) do
  redis.call('HDEL', KEYS[1], id)
  redis.call('ZREM', KEYS[2], id)
end
"""
_REPORT = f"""{_PRUNE}
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('ZADD', KEYS[2], now, ARGV[1])
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, {TTL_MS}) end
"""
_READ = f"""{_PRUNE}
local workers = {{}}
for _, id in ipairs(redis.call('ZRANGE', KEYS[2], 0, -1)) do
  workers[#workers + 1] = redis.call('HGET', KEYS[1], id) or nil
end
return workers
"""
_LEAVE = "redis.call('HDEL', KEYS[1], ARGV[1]) redis.call('ZREM', KEYS[2], ARGV[1])"


class _Named(Protocol):
    id: str


Entry = TypeVar("Entry", bound=_Named)


class Roster(Generic[Entry]):
    def __init__(self, redis: Commands, name: str, kind: type[Entry]) -> None:
        self._redis, self._keys = redis, roster_keys(name)
        self._decoder = msgspec.msgpack.Decoder(kind)
        self._recent: list[Entry] = []
        self._read_at = 0.0

    async def report(self, entry: Entry) -> None:
        await self._redis.run(script(_REPORT, self._keys, entry.id, msgspec.msgpack.encode(entry)))

    async def leave(self, entry_id: str) -> None:
        await self._redis.run(script(_LEAVE, self._keys, entry_id))

    async def recent(self) -> list[Entry]:
        """A long list is read less often, or its shard's load would grow with the square."""
        if time.monotonic() >= self._read_at + (len(self._recent) - 16) / _ENTRIES_A_SECOND:
            self._recent, self._read_at = await self.read(), time.monotonic()
        return self._recent

    async def read(self) -> list[Entry]:
        entries = []
        for encoded in await self._redis.run(script(_READ, self._keys)):
            with contextlib.suppress(msgspec.DecodeError):
                entries.append(self._decoder.decode(encoded))
        return sorted(entries, key=lambda entry: entry.id)
