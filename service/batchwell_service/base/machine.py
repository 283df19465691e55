"""The cores and the memory that this process may use."""

import os
import sys

import psutil

from batchwell_service.base import cgroups


def usable_memory() -> int:
    """In bytes, within a container's or a job's limit."""
    total: int = psutil.virtual_memory().total
    return min(total, cgroups.memory_limit() or total)


def usable_cores() -> int:
    """Within a container's or a job's limit."""
    cores = own_cores()
    return min(cores, cgroups.cpu_quota() or cores)


def own_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
