"""The names of Batchwell's keys and channels. In a cluster, the part in braces picks the shard."""

PREFIX = "bw1"
# Every key expires this long after its owner last asked for it.
TTL_MS = 30_000

ROSTER_KEYS = (f"{PREFIX}:{{tasks}}:workers", f"{PREFIX}:{{tasks}}:workers:seen")


def queue_keys(queue: str) -> tuple[str, str]:
    """The stream, and the hash from task ids to its entries."""
    return f"{PREFIX}:{{tasks}}:{queue}", f"{PREFIX}:{{tasks}}:{queue}:entries"


def task_keys(task_id: str) -> tuple[str, str]:
    return f"{PREFIX}:{{{task_id}}}:holders", f"{PREFIX}:{{{task_id}}}:result"


def frame_key(task_id: str, attempt: str, number: int) -> str:
    return f"{PREFIX}:{{{task_id}}}:{attempt}:{number}"


def gateway_channel(gateway_id: str) -> str:
    return f"{PREFIX}:gateway:{gateway_id}"
