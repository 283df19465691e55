"""Gives each job a lane of its queue, on which all gateways agree.

A busy worker can then take a light job's task without taking the heavy ones that came before it.
"""

import collections
import time
from collections.abc import Sequence

from batchwell_service.base.hashing import fingerprint
from batchwell_service.broker.redis.commands import Commands, script
from batchwell_service.broker.redis.keys import lane_owner_key, lanes_of
from batchwell_service.broker.task import Task

_OWNED_MS, _RENEWAL_SECONDS = 6000, 2.0

# The DEL is a write that needs no memory, which lets the SET through at `maxmemory`.
_OWN = f"""
for number, key in ipairs(KEYS) do
  if redis.call('GET', key) == ARGV[1] then
    redis.call('PEXPIRE', key, {_OWNED_MS})
    return number
  end
end
for number, key in ipairs(KEYS) do
  if redis.call('EXISTS', key) == 0 then
    redis.call('DEL', key)
    redis.call('SET', key, ARGV[1], 'PX', {_OWNED_MS})
    return number
  end
end
return tonumber(string.sub(ARGV[1], 1, 6), 16) % #KEYS + 1
"""


class Lanes:
    def __init__(self, redis: Commands) -> None:
        self._redis = redis
        self._of_job: dict[object, tuple[str, float]] = {}  # and when to ask again
        self._of_task: dict[str, str] = {}

    async def place(self, tasks: Sequence[Task]) -> dict[str, list[Task]]:
        """A task stays in the lane that it was first put in."""
        lanes = collections.defaultdict(list)
        for task in tasks:
            lanes[self._of_task.setdefault(task.id, await self._lane(task))].append(task)
        return lanes

    def forget(self, tasks: Sequence[Task]) -> dict[str, str]:
        return {task.id: self._of_task.pop(task.id) for task in tasks if task.id in self._of_task}

    async def _lane(self, task: Task) -> str:
        lane, due = self._of_job.get(task.job, ("", 0.0))
        if due <= (now := time.monotonic()):
            lanes = lanes_of(task.queue)
            owning = script(_OWN, list(map(lane_owner_key, lanes)), fingerprint(task.job))
            lane = lanes[await self._redis.run(owning) - 1]
            self._of_job = {job: it for job, it in self._of_job.items() if it[1] > now}
            self._of_job[task.job] = lane, now + _RENEWAL_SECONDS
        return lane
