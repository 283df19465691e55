"""How many cores and how much memory are used, on a made-up machine of 96 cores."""

import os

import psutil
import pytest

from batchwell import Loader
from batchwell._ranks import local_world_size
from batchwell_service.app import tuning
from batchwell_service.base import cgroups
from batchwell_service.base.machine import usable_cores, usable_memory
from tests.harness.toy import toy_entry, write_pipelines

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")

GIB = 1 << 30
V2 = ["/ {top} rw shared:9 - cgroup2 cgroup2 rw,nsdelegate"]


def v1(root="/"):
    names = ("cpuset", "cpu,cpuacct", "memory")
    mounts = [f"{root} {{top}}/{name} rw - cgroup cgroup rw,{name}" for name in names]
    return ["/ {top}/unified rw - cgroup2 cgroup2 rw", *mounts]


def v1_groups(path):
    return f"4:memory:{path}\n3:cpuset:{path}\n2:cpu,cpuacct:{path}\n1:name=systemd:/\n0::/"


def v1_limits(folder, quota, memory):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000,
        f"memory/{folder}/memory.limit_in_bytes": memory,
    }


def v2_limits(folder, quota, memory):
    return {f"{folder}/cpu.max": f"{quota} 100000", f"{folder}/memory.max": memory}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(groups="0::/", mounts=V2, files=(), cores=96, variables=""):
        top = tmp_path / "sys"
        lines = ["/ / rw - ext4 /dev/sda1 rw", *mounts]
        (tmp_path / "mountinfo").write_text(
            "".join(f"30 20 0:26 {line.format(top=top)}\n" for line in lines)
        )
        (tmp_path / "cgroup").write_text(groups + "\n")
        for name, value in dict(files).items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{value}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    return set_up


NONE_V1 = (-1, 9223372036854771712)
LIMITED = {
    "v1 on a host": (v1_groups("/a/b"), v1(), v1_limits("a/b", 400000, GIB)),
    "v1 on a parent": (
        v1_groups("/a/b"),
        v1(),
        v1_limits("a", 400000, GIB) | v1_limits("a/b", *NONE_V1),
    ),
    "v1 in a container": (v1_groups("/docker/1f"), v1("/docker/1f"), v1_limits(".", 400000, GIB)),
    "v1 under another name": (v1_groups("/"), v1("/docker/1f"), v1_limits(".", 400000, GIB)),
    "v2 in a container": ("0::/", V2, v2_limits(".", 350000, GIB)),
    "v2 on a parent": (
        "0::/a/b:c",
        V2,
        v2_limits("a", 400000, GIB) | v2_limits("a/b:c", *["max"] * 2),
    ),
    "v2 on both": ("0::/a/b", V2, v2_limits("a", 800000, GIB) | v2_limits("a/b", 400000, 2 * GIB)),
}


@pytest.mark.parametrize("name", LIMITED)
def test_a_limit_is_found(machine, name):
    machine(*LIMITED[name])
    assert (usable_cores(), usable_memory()) == (4, GIB)


@pytest.mark.parametrize(
    "layout",
    [
        (),  # there is no /proc
        ("0::/a", []),
        ("0::/a", V2, v2_limits("a", "max", "max") | v2_limits("other", 100000, GIB)),
        (v1_groups("/a"), v1(), v1_limits("a", *NONE_V1)),
    ],
)
def test_no_limit(machine, tmp_path, layout):
    machine(*layout)
    if not layout:
        (tmp_path / "cgroup").unlink()
    assert (usable_cores(), usable_memory()) == (96, psutil.virtual_memory().total)


SRUN = "SLURM_PROCID=3 SLURM_NTASKS=64 SLURM_STEP_ID=0"
EIGHT_TASKS = f"{SRUN} SLURM_STEP_TASKS_PER_NODE=8(x8)"
TORCHRUN = "RANK=3 WORLD_SIZE=64 LOCAL_WORLD_SIZE=4"
MPIRUN = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=64 OMPI_COMM_WORLD_LOCAL_SIZE=8"


@pytest.mark.parametrize(
    ("variables", "cores", "files", "share"),
    [
        ("", 12, {}, 12),
        (f"{EIGHT_TASKS} SLURM_CPUS_ON_NODE=96", 12, {}, 12),
        (f"{EIGHT_TASKS} SLURM_CPUS_ON_NODE=96", 96, {}, 12),  # not bound
        (f"{EIGHT_TASKS} SLURM_CPUS_ON_NODE=48", 48, {}, 6),  # half of a shared machine
        (f"{EIGHT_TASKS} SLURM_CPUS_ON_NODE=96", 48, {}, 12),  # bound to sockets
        (SRUN, 12, {}, 12),
        (SRUN, 96, {}, 1),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_CPUS_ON_NODE=48", 48, {}, 48),  # a batch script
        (TORCHRUN, 96, {}, 24),
        (TORCHRUN, 12, {}, 3),  # under taskset
        (TORCHRUN, 96, v2_limits(".", 1600000, "max"), 4),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=2 SLURM_CPUS_ON_NODE=96 {TORCHRUN}", 48, {}, 12),
        (MPIRUN, 48, {}, 12),
        (MPIRUN, 4, {}, 4),
        (MPIRUN, 16, {"cpuset.cpus.effective": "0-7,20,30-36"}, 2),  # a container's cores
        ("PMI_RANK=3 PMI_SIZE=64", 12, {}, 12),
        ("RANK=3 WORLD_SIZE=8", 48, {}, 6),
    ],
)
def test_a_ranks_share(machine, variables, cores, files, share):
    machine(files=files, cores=cores, variables=variables)
    assert tuning.cores_of_one_rank(1, local_world_size) == share


def test_local_mode_starts_a_worker_for_each_bound_core(machine, tmp_path):
    machine(cores=2, variables=f"{EIGHT_TASKS} SLURM_CPUS_ON_NODE=16")
    before = set(psutil.Process().children())
    with Loader(write_pipelines(tmp_path, toy=toy_entry(200)), "toy", 1) as loader:
        next(iter(loader))
        assert len(set(psutil.Process().children()) - before) == 2
