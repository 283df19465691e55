"""Settings and sizes for Batchwell's own processes. None is ever applied to a trainer's."""

import contextlib
import ctypes
import os
import resource
import sys

import psutil

from batchwell._ranks import environment_number, local_world_size
from batchwell_service.base import cgroups

# glibc would hand every freed frame back to the kernel, and fault its pages in again.
_MMAP_THRESHOLD, _TRIM_THRESHOLD = 32 << 20, 128 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
MALLOC_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(_MMAP_THRESHOLD),
    "MALLOC_TRIM_THRESHOLD_": str(_TRIM_THRESHOLD),
}
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK")


def worker_environment() -> dict[str, str]:
    return {
        **MALLOC_VARIABLES,
        **os.environ,
        "PYTHONHASHSEED": "0",  # or the order of a set would differ between processes
        **dict.fromkeys(_THREAD_VARIABLES, "1"),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
    }


def tune_service_process() -> None:
    with contextlib.suppress(AttributeError, OSError):  # only glibc has mallopt
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each stream and stored batch is a descriptor
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def usable_memory() -> int:
    """In bytes, within a container's or a job's limit."""
    total: int = psutil.virtual_memory().total
    return min(total, cgroups.memory_limit() or total)


def usable_cores() -> int:
    """The cores that this process may use, within a container's or a job's limit."""
    cores = _own_cores()
    return min(cores, cgroups.cpu_quota() or cores)


def cores_of_one_rank(world_size: int) -> int:
    """This trainer's share of the cores that the ranks on its machine have together."""
    own, together, ranks = _own_cores(), _cores_of_local_ranks(), local_world_size(world_size)
    # If no launcher says how many are here, the count is a guess that grows with the world size.
    # Cores that this rank is bound to are better evidence.
    is_guess = local_world_size(ranks + 1) > ranks
    share = own if is_guess and own < together else min(own, together // ranks)
    if quota := cgroups.cpu_quota():
        share = min(share, quota // ranks)
    return max(share, 1)


def _own_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _cores_of_local_ranks() -> int:
    """srun and mpirun may bind each rank to a part of them. Other launchers' ranks inherit all."""
    if "LOCAL_WORLD_SIZE" not in os.environ:  # torchrun sets it, also when srun has started it
        machine = os.cpu_count() or 1
        if "SLURM_PROCID" in os.environ:
            return environment_number("SLURM_CPUS_ON_NODE") or machine
        if not os.environ.keys().isdisjoint(_MPI_RANKS):
            return cgroups.cpuset_size() or machine
    return _own_cores()
