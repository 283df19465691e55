"""Frames and results in Redis. A task's keys share its hash tag, so tasks spread over shards.

Each script begins with a write that needs no memory. That lets it finish at `maxmemory`, where
only frames are refused.
"""

import asyncio
import enum
from collections.abc import Container, Sequence

import msgspec

from batchwell.wire.frames import Buffer
from batchwell_service.broker.redis.commands import Command, Commands, script
from batchwell_service.broker.redis.keys import TTL_MS, frame_key, task_keys
from batchwell_service.broker.task import Manifest, Result, Task

_RESULTS = msgspec.msgpack.Decoder(Result)
FRAMES_A_READ = 2  # with more, they leave the processor's cache before they are sent
_MOST_READS = 16  # at a time: Redis holds a copy of each frame until it is sent


class Maker(enum.IntEnum):
    """Who sees to an unfinished task. A gateway with workers of its own may, if it asks first."""

    ANY_WORKER = 0
    THIS = 1
    THIS_FOR_OTHERS = 2
    ANOTHER = 3


# A stored result is "<attempt> <frame count> <msgpack>".
_COMMON = f"""
local holders, result = KEYS[1], KEYS[2]
local base, ttl = string.sub(holders, 1, -#'holders' - 1), {TTL_MS}
local function each_frame(stored, ...)
  local attempt, count = string.match(stored, '^(%x*) (%d+) ')
  local command, found = {{...}}, 0
  table.insert(command, 2, '')
  for number = 0, tonumber(count) - 1 do
    command[2] = base .. attempt .. ':' .. number
    found = found + redis.call(unpack(command))
  end
  return found == tonumber(count)
end
local function drop(stored)
  if stored then each_frame(stored, 'DEL') redis.call('DEL', result) end
end
"""
# A maker that is asked must renew its claim in time, or it counts as dead.
_HOLD = f"""{_COMMON}
local me, will_make, patience, claim = ARGV[1], ARGV[2] == '1', ARGV[3], base .. 'maker'
redis.call('PEXPIRE', holders, ttl)
local is_new = redis.call('SADD', holders, me) == 1
redis.call('PEXPIRE', holders, ttl)
local stored = redis.call('GET', result)
if stored and each_frame(stored, 'PEXPIRE', ttl) then
  redis.call('PEXPIRE', result, ttl)
  redis.call('DEL', claim)
  return stored
end
drop(stored)
local maker = redis.call('GET', claim)
if maker and maker ~= me then
  if is_new then redis.call('PEXPIRE', claim, patience) end
  redis.pcall('PUBLISH', maker, ARGV[4])
  return {Maker.ANOTHER}
end
local is_alone = will_make and #redis.call('SMEMBERS', holders) == 1
if is_alone or (maker and will_make) then
  redis.call('SET', claim, me, 'PX', is_alone and ttl or patience)
  return is_alone and {Maker.THIS} or {Maker.THIS_FOR_OTHERS}
end
if maker then redis.call('DEL', claim) end
return {Maker.ANY_WORKER}
"""
_RELEASE = f"""{_COMMON}
redis.call('SREM', holders, ARGV[1])
if redis.call('GET', base .. 'maker') == ARGV[1] then redis.call('DEL', base .. 'maker') end
if redis.call('EXISTS', holders) == 1 then return 0 end
local stored = redis.call('GET', result)
drop(stored)
return stored and 0 or 1
"""
_DISCARD = f"""{_COMMON}
local stored = redis.call('GET', result)
if stored and string.match(stored, '^%x*') == ARGV[1] then drop(stored) end
"""
_IS_WANTED = "return redis.call('EXISTS', KEYS[1]) - redis.call('EXISTS', KEYS[2])"
_PUBLISH = f"""{_COMMON}
redis.call('PEXPIRE', result, ttl)
if redis.call('GET', result) == ARGV[1] then return end
if redis.call('EXISTS', holders) == 0 or not each_frame(ARGV[1], 'PEXPIRE', ttl)
    or not redis.call('SET', result, ARGV[1], 'NX', 'PX', ttl) then
  each_frame(ARGV[1], 'DEL')
  return
end
local is_unannounced = false
for _, gateway in ipairs(redis.call('SMEMBERS', holders)) do
  if type(redis.pcall('PUBLISH', gateway, ARGV[2])) == 'table' then is_unannounced = true end
end
return is_unannounced
"""


def _script(source: str, task: Task, *arguments: str | bytes | int) -> Command:
    return script(source, task_keys(task.id), *arguments)


class FrameStore:
    """A gateway is named by the channel on which it listens for results."""

    def __init__(self, redis: Commands) -> None:
        self._redis = redis
        self._reads = asyncio.Semaphore(_MOST_READS)

    async def hold(
        self, gateway: str, tasks: Sequence[Task], will_make: Container[str], patience: float
    ) -> list[Result | Maker]:
        """Records the gateway's interest, and returns the results that are whole."""
        milliseconds = int(patience * 1000)
        answers = await self._redis.run_all(
            [
                _script(_HOLD, task, gateway, int(task.id in will_make), milliseconds, task.id)
                for task in tasks
            ]
        )
        return [
            Maker(it) if isinstance(it, int) else _RESULTS.decode(it.split(b" ", 2)[2])
            for it in answers
        ]

    async def release(self, gateway: str, tasks: Sequence[Task]) -> list[Task]:
        """Returns the unfinished tasks that nobody wants any more."""
        orphaned = await self._redis.run_all([_script(_RELEASE, task, gateway) for task in tasks])
        return [task for task, is_orphan in zip(tasks, orphaned, strict=True) if is_orphan]

    async def discard(self, task: Task, result: Result) -> None:
        await self._redis.run(_script(_DISCARD, task, result.attempt))

    async def get(self, task: Task, attempt: str, numbers: range) -> list[Buffer | None]:
        if len(numbers) > FRAMES_A_READ:
            parts = (range(at, numbers.stop)[:FRAMES_A_READ] for at in numbers[::FRAMES_A_READ])
            found = await asyncio.gather(*(self.get(task, attempt, part) for part in parts))
            return [frame for frames in found for frame in frames]
        keys = [frame_key(task.id, attempt, number) for number in numbers]
        async with self._reads:
            return await self._redis.run_all([Command(k, ("GET", k)) for k in keys], as_views=True)

    async def probe(self) -> None:
        """Writes nothing, but raises BrokerFull where any frame would be refused."""
        key = frame_key("0" * 32, "0", 0)
        await self._redis.run(Command(key, ("SET", key, "", "XX")))

    async def are_wanted(self, tasks: Sequence[Task]) -> list[bool]:
        answers = await self._redis.run_all([_script(_IS_WANTED, task) for task in tasks])
        return [answer == 1 for answer in answers]

    async def publish(self, task: Task, result: Result, *then: Command) -> None:
        """The first whole attempt wins; the frames of any other are removed."""
        frames = result.frames if isinstance(result, Manifest) else 0
        stored = f"{result.attempt} {frames} ".encode() + msgspec.msgpack.encode(result)
        is_unannounced, *_ = await self._redis.run_in_order(
            [_script(_PUBLISH, task, stored, task.id), *then]
        )
        if is_unannounced and self._redis.rights.has_channels:
            await self._redis.check_rights()  # which says so
