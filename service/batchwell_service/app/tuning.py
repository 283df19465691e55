"""Settings and sizes for Batchwell's own processes. None is ever applied to a trainer's."""

import contextlib
import ctypes
import gc
import os
import resource
from collections.abc import Callable

from batchwell_service.base import cgroups
from batchwell_service.base.machine import own_cores
from batchwell_service.base.processes import MMAP_THRESHOLD, TRIM_THRESHOLD

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK")


def tune_service_process() -> None:
    with contextlib.suppress(AttributeError, OSError):  # only glibc has mallopt
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, TRIM_THRESHOLD)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each stream and stored batch is a descriptor
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def give_back_free_memory() -> None:
    """The heaps keep what is freed, so they would stay as large as the worst moment made them."""
    gc.collect()  # a pipeline refers to itself, and a steady process may never run a full one
    with contextlib.suppress(AttributeError, OSError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def cores_of_one_rank(world_size: int, local_world_size: Callable[[int], int]) -> int:
    """This trainer's share of the cores that the ranks on its machine have together."""
    own, together, ranks = own_cores(), _cores_of_local_ranks(), local_world_size(world_size)
    # If no launcher says how many are here, the count is a guess that grows with the world size.
    # Cores that this rank is bound to are better evidence.
    is_guess = local_world_size(ranks + 1) > ranks
    share = own if is_guess and own < together else min(own, together // ranks)
    if quota := cgroups.cpu_quota():
        share = min(share, quota // ranks)
    return max(share, 1)


def _cores_of_local_ranks() -> int:
    """srun and mpirun may bind each rank to a part of them. Other launchers' ranks inherit all."""
    if "LOCAL_WORLD_SIZE" not in os.environ:  # torchrun sets it, also when srun has started it
        machine = os.cpu_count() or 1
        if "SLURM_PROCID" in os.environ:
            on_node = os.environ.get("SLURM_CPUS_ON_NODE", "")
            return int(on_node) if on_node.isdecimal() else machine
        if not os.environ.keys().isdisjoint(_MPI_RANKS):
            return cgroups.cpuset_size() or machine
    return own_cores()
