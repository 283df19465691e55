"""Gives each job a lane of its queue, on which all gateways agree.

A busy worker can then take a light job's task without taking the heavy ones that came before it.
"""

import time
from collections.abc import Sequence

from batchwell_service.base.hashing import fingerprint
from batchwell_service.broker.base import LANE_SECONDS
from batchwell_service.broker.redis.commands import Commands, script
from batchwell_service.broker.redis.keys import lane_owner_key, lanes_of
from batchwell_service.broker.task import Task

_OWNED_MS, _RENEWAL_SECONDS = LANE_SECONDS * 1000, LANE_SECONDS / 3

# The DEL is a write that needs no memory, which lets the SET through at `maxmemory`.
_OWN = f"""
for number, key in ipairs(KEYS) do
  if redis.call('GET', key) == ARGV[1] then
    redis.call('PEXPIRE', key, {_OWNED_MS})
    return number
  end
end
-- One that no job has, or else one without tasks.
for _, suffix in ipairs({{':job', ':entries'}}) do
  for number, key in ipairs(KEYS) do
    if redis.call('EXISTS', string.sub(key, 1, -#':job' - 1) .. suffix) == 0 then
      redis.call('DEL', key)
      redis.call('SET', key, ARGV[1], 'PX', {_OWNED_MS})
      return number
    end
  end
end
return tonumber(string.sub(ARGV[1], 1, 6), 16) % #KEYS + 1
"""


class Lanes:
    def __init__(self, redis: Commands) -> None:
        self._redis = redis
        self._of_job: dict[object, str] = {}
        self._renew_at = 0.0

    async def of(self, tasks: Sequence[Task]) -> list[str]:
        if self._renew_at <= (now := time.monotonic()):
            self._of_job, self._renew_at = {}, now + _RENEWAL_SECONDS
        unknown = list({task.job: None for task in tasks if task.job not in self._of_job})
        numbers = await self._redis.run_all(
            [
                script(_OWN, list(map(lane_owner_key, lanes_of(job[0]))), fingerprint(job))
                for job in unknown
            ]
        )
        for job, number in zip(unknown, numbers, strict=True):
            self._of_job[job] = lanes_of(job[0])[number - 1]
        return [self._of_job[task.job] for task in tasks]
