"""Task queues: a few Redis streams for each version, read through a consumer group.

A pending entry is a lease, and its idle time is the lease's age. A slow worker's lease counts no
delivery, and the entry stays in line. Each script begins with a write that needs no memory, which
lets it finish at `maxmemory`.
"""

import collections
import enum
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from batchwell_service.broker.base import Pending
from batchwell_service.broker.redis.commands import Command, Commands, script
from batchwell_service.broker.redis.connection import Words
from batchwell_service.broker.redis.failures import QueueGone
from batchwell_service.broker.redis.keys import TTL_MS, late_lane, queue_keys, spare_lane
from batchwell_service.broker.redis.lanes import Lanes
from batchwell_service.broker.task import Task

_GROUP = "workers"
_BLOCK_MS = 500
_MOST_LOOKED_AT = 1024

_COMMON = f"""
local stream, entries, group, ttl = KEYS[1], KEYS[2], '{_GROUP}', {TTL_MS}
local function keep() redis.call('PEXPIRE', stream, ttl) redis.call('PEXPIRE', entries, ttl) end
local function lease(entry) return redis.call('XPENDING', stream, group, entry, entry, 1)[1] end
-- If XDEL were refused after XACK, the entry would pass for queued and never be delivered.
local function remove(entry)
  redis.call('XDEL', stream, entry)
  redis.call('XACK', stream, group, entry)
end
keep()
-- From 0, so that entries added before the group are delivered too.
if redis.call('EXISTS', stream) == 0 then
  redis.call('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
  keep()
end
"""
_ENSURE = f"""{_COMMON}
local states = {{}}
for at = 2, #ARGV, 2 do
  local entry, state = redis.call('HGET', entries, ARGV[at]), 'QUEUED'
  local present = entry and #redis.call('XRANGE', stream, entry, entry) > 0
  local held = present and lease(entry)
  if held and held[3] > tonumber(ARGV[1]) then
    remove(entry)
    present, state = false, 'REQUEUED'
  elseif held and held[4] > 0 then
    state = 'RUNNING'
  end
  if not present then
    redis.call('HSET', entries, ARGV[at], redis.call('XADD', stream, '*', ARGV[at], ARGV[at + 1]))
  end
  states[#states + 1] = state
end
keep()
return states
"""
# A task that is being made stays, in case its trainer is only reconnecting.
_WITHDRAW = f"""{_COMMON}
for _, id in ipairs(ARGV) do
  local entry = redis.call('HGET', entries, id)
  local held = entry and lease(entry)
  if entry and not (held and held[3] < 1000) then remove(entry) redis.call('HDEL', entries, id) end
end
"""
_TAKE_BACK = f"""{_COMMON}
local entry = redis.call('HGET', entries, ARGV[1])
local held = entry and lease(entry)
if held and held[4] > 0 then return 0 end
if entry then remove(entry) redis.call('HDEL', entries, ARGV[1]) end
return 1
"""
# Whoever reaches the entry in its turn takes it over, so nobody ever waits for this lease.
_TAKE_LAST = f"""{_COMMON}
local line = redis.call('XRANGE', stream, '-', '+', 'COUNT', {_MOST_LOOKED_AT})
local ahead = #line - redis.call('XPENDING', stream, group)[1] - 1
for at = ahead < tonumber(ARGV[2]) and 0 or #line, 1, -1 do
  if not lease(line[at][1]) then
    redis.call('XCLAIM', stream, group, ARGV[1], 0, line[at][1], 'FORCE', 'RETRYCOUNT', 0, 'JUSTID')
    return {{line[at][1], line[at][2][2]}}
  end
end
"""
# The owner is checked, or a worker that wakes late would take its task back.
_RENEW = f"""{_COMMON}
for at = 2, #ARGV do
  local held = lease(ARGV[at])
  if held and held[2] == ARGV[1] then
    redis.call('XCLAIM', stream, group, ARGV[1], 0, ARGV[at], 'JUSTID')
  end
end
"""
_FINISH = f"""{_COMMON}
remove(ARGV[1])
if redis.call('HGET', entries, ARGV[2]) == ARGV[1] then redis.call('HDEL', entries, ARGV[2]) end
"""
_FORGET_IDLE = f"""{_COMMON}
for _, consumer in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
  if consumer[6] > ttl then
    local left = redis.call('XPENDING', stream, group, '-', '+', 10000, consumer[2])
    for _, held in ipairs(left) do
      local task = redis.call('XRANGE', stream, held[1], held[1])[1]
      if task and held[3] > ttl then remove(held[1]) redis.call('HDEL', entries, task[2][1]) end
    end
    if #redis.call('XPENDING', stream, group, '-', '+', 1, consumer[2]) == 0 then
      redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer[2])
    end
  end
end
"""


class Line(enum.Enum):
    """Which of its lanes a task waits in. It may be in several."""

    MAIN = enum.auto()
    SPARE = enum.auto()
    LATE = enum.auto()


class Claim(NamedTuple):
    task: Task
    lane: str
    entry: bytes

    @property
    def key(self) -> bytes:
        return self.lane.encode() + self.entry

    @property
    def finishing(self) -> Command:
        return _script(_FINISH, self.lane, self.entry, self.task.id)


def _script(source: str, lane: str, *arguments: str | bytes | int) -> Command:
    return script(source, queue_keys(lane), *arguments)


@functools.lru_cache(64)
def _streams_of(lanes: tuple[str, ...]) -> dict[bytes, str]:
    return {queue_keys(lane)[0].encode(): lane for lane in lanes}


class TaskQueue:
    def __init__(self, redis: Commands) -> None:
        self._redis, self._lanes = redis, Lanes(redis)
        self._places: dict[str, dict[Line, str]] = {}  # a task stays where it was first put

    def has(self, task: Task, line: Line) -> bool:
        return line in self._places.get(task.id, ())

    async def ensure(self, tasks: Sequence[Task], line: Line, lease: float) -> dict[str, Pending]:
        """Queues each task that is neither queued nor under a lease younger than these seconds."""
        new = [task for task in tasks if not self.has(task, line)]
        for task, lane in zip(new, await self._lanes_for(new, line), strict=True):
            self._places.setdefault(task.id, {})[line] = lane
        lanes = collections.defaultdict(list)
        for task in tasks:
            lanes[self._places[task.id][line]].append(task)
        answers = await self._redis.run_all(
            [
                _script(_ENSURE, lane, int(lease * 1000), *_ids_and_bytes(its_tasks))
                for lane, its_tasks in lanes.items()
            ]
        )
        return {
            task.id: Pending[name.decode()]
            for its_tasks, names in zip(lanes.values(), answers, strict=True)
            for task, name in zip(its_tasks, names, strict=True)
        }

    async def take_back(self, tasks: Sequence[Task]) -> list[bool]:
        """Removes each from its spare lane, unless a worker has begun on it."""
        pairs = [(self._places[task.id][Line.SPARE], task.id) for task in tasks]
        are_back = await self._redis.run_all([_script(_TAKE_BACK, *pair) for pair in pairs])
        for task in itertools.compress(tasks, are_back):
            del self._places[task.id][Line.SPARE]
        return are_back

    def forget(self, tasks: Sequence[Task]) -> list[tuple[str, str]]:
        """For tasks that this gateway no longer wants. Returns pairs of a lane and an id."""
        return [(lane, it.id) for it in tasks for lane in self._places.pop(it.id, {}).values()]

    async def withdraw(self, places: Sequence[tuple[str, str]]) -> None:
        await self._redis.run_all([_script(_WITHDRAW, *place) for place in places])

    async def take_last(self, worker: str, lanes: Sequence[str], ahead: int) -> Claim | None:
        """The last task of a lane in which at least so many others wait before it."""
        for lane in lanes:
            if found := await self._redis.run(_script(_TAKE_LAST, lane, worker, ahead)):
                return Claim(msgspec.msgpack.decode(found[1], type=Task), lane, found[0])
        return None

    async def take(self, worker: str, lanes: Sequence[str], count: int) -> list[Claim]:
        """Waits briefly for up to `count` tasks from each lane. With 0 it takes one, or none."""
        streams = _streams_of(tuple(lanes))
        limits: Words = ("COUNT", count, "BLOCK", _BLOCK_MS) if count else ("COUNT", 1)
        words: Words = ("XREADGROUP", "GROUP", _GROUP, worker, *limits, "STREAMS", *streams)
        try:
            reply = await self._redis.run(
                Command(queue_keys(lanes[0])[0], (*words, *[b">"] * len(streams)))
            )
        except QueueGone:
            await self.renew(worker, lanes, [])  # makes the groups again
            return []
        return [
            Claim(msgspec.msgpack.decode(encoded, type=Task), streams[stream], entry)
            for stream, entries in reply or []
            for entry, fields in entries
            # redis-py, which steps in for a cluster, makes a dict of them.
            for encoded in (fields.values() if isinstance(fields, dict) else fields[1::2])
        ]

    async def renew(self, worker: str, lanes: Sequence[str], claims: Sequence[Claim]) -> None:
        """Keeps the claims' leases, and these lanes from expiring."""
        await self._redis.run_all(
            [
                _script(_RENEW, lane, worker, *(c.entry for c in claims if c.lane == lane))
                for lane in {*lanes, *(claim.lane for claim in claims)}
            ]
        )

    async def finish(self, claim: Claim) -> None:
        await self._redis.run(claim.finishing)

    async def forget_idle_consumers(self, lanes: Sequence[str]) -> None:
        """Clears what dead workers left. Each starting worker does it, so it never piles up."""
        await self._redis.run_all([_script(_FORGET_IDLE, lane) for lane in lanes])

    async def _lanes_for(self, tasks: Sequence[Task], line: Line) -> list[str]:
        if line is Line.LATE:
            return [late_lane(task.queue) for task in tasks]
        lanes = await self._lanes.of(tasks)
        return lanes if line is Line.MAIN else list(map(spare_lane, lanes))


def _ids_and_bytes(tasks: Sequence[Task]) -> list[bytes]:
    return [part for task in tasks for part in (task.id.encode(), task.encoded)]
