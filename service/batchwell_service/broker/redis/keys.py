"""The names of Batchwell's keys and channels. In a cluster, the part in braces picks the shard."""

import functools

from batchwell_service.broker.base import LANES

PREFIX = "bw1"
# Every key expires this long after its owner last asked for it.
TTL_MS = 30_000
_SPARE = ":spare"


def roster_keys(name: str) -> tuple[str, str]:
    """Its entries, and when each was last renewed."""
    return f"{PREFIX}:{{tasks}}:{name}", f"{PREFIX}:{{tasks}}:{name}:seen"


def lanes_of(queue: str) -> list[str]:
    """Each job's tasks wait in a lane of their own, as long as there are enough."""
    return [queue, *(f"{queue}:lane{number}" for number in range(1, LANES))]


def spare_lane(lane: str) -> str:
    """For tasks that their gateway's own workers will make, unless an idle one comes first."""
    return lane + _SPARE


def main_lane(lane: str) -> str:
    return lane.removesuffix(_SPARE)


def late_lane(queue: str) -> str:
    """For second copies of tasks that are late."""
    return f"{queue}:late"


@functools.lru_cache(1024)
def every_lane_of(queue: str) -> tuple[str, ...]:
    return late_lane(queue), *lanes_of(queue), *map(spare_lane, lanes_of(queue))


def lane_owner_key(lane: str) -> str:
    return f"{PREFIX}:{{tasks}}:{lane}:job"


def queue_keys(queue: str) -> tuple[str, str]:
    """A lane's stream, and the hash from task ids to its entries."""
    return f"{PREFIX}:{{tasks}}:{queue}", f"{PREFIX}:{{tasks}}:{queue}:entries"


def task_keys(task_id: str) -> tuple[str, str]:
    return f"{PREFIX}:{{{task_id}}}:holders", f"{PREFIX}:{{{task_id}}}:result"


def frame_key(task_id: str, attempt: str, number: int) -> str:
    return f"{PREFIX}:{{{task_id}}}:{attempt}:{number}"


def gateway_channel(gateway_id: str) -> str:
    return f"{PREFIX}:gateway:{gateway_id}"
