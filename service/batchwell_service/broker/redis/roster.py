"""The list of live workers, of every release and with any data."""

import contextlib

import msgspec

from batchwell_service.broker.base import WorkerInfo
from batchwell_service.broker.redis.commands import Commands, script
from batchwell_service.broker.redis.keys import ROSTER_KEYS, TTL_MS

_ABSENT_MS = 3000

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


class Roster:
    def __init__(self, redis: Commands) -> None:
        self._redis = redis

    async def report(self, worker: WorkerInfo) -> None:
        await self._redis.run(
            script(_REPORT, ROSTER_KEYS, worker.id, msgspec.msgpack.encode(worker))
        )

    async def leave(self, worker_id: str) -> None:
        await self._redis.run(script(_LEAVE, ROSTER_KEYS, worker_id))

    async def read(self) -> list[WorkerInfo]:
        workers = []
        for encoded in await self._redis.run(script(_READ, ROSTER_KEYS)):
            with contextlib.suppress(msgspec.DecodeError):
                workers.append(msgspec.msgpack.decode(encoded, type=WorkerInfo))
        return sorted(workers, key=lambda worker: worker.id)
