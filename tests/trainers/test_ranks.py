import os
import pty
import subprocess
import sys

import pytest

import batchwell
from batchwell import Loader
from batchwell._ranks import find_rank, local_world_size

SBATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=4(x2) SLURM_NODEID=0"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_TASKS_PER_NODE=4(x2)"
ONE_A_NODE = f"{SRUN} SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2)"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=2"
LIGHTNING_CHILD = "WORLD_SIZE=2 LOCAL_RANK=1 NODE_RANK=0"


@pytest.fixture
def export(monkeypatch):
    def export(variables):
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))

    return export


@pytest.mark.parametrize(
    ("variables", "rank", "world_size", "local"),
    [
        ("", 0, 1, 1),
        ("RANK=3 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", 3, 8, 4),
        ("SLURM_PROCID=3 SLURM_NTASKS=8", 3, 8, 8),
        (SRUN, 0, 8, 4),
        (f"{SRUN} SLURM_PROCID=7 SLURM_STEP_TASKS_PER_NODE=3(x2),2 SLURM_NODEID=2", 7, 8, 2),
        (f"{SRUN} SLURM_PROCID=3 WORLD_SIZE=8", 3, 8, 4),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1", 0, 1, 1),
        (SBATCH, 0, 1, 1),
        ("SLURM_JOB_ID=7 SLURM_NTASKS=8", 0, 1, 1),
        (f"{SRUN} SLURM_STEP_ID=4294967290", 0, 1, 1),
        (f"{SRUN} SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=8", 0, 1, 1),
        (f"{SRUN} SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=2", 0, 4, 2),
        (f"{ONE_A_NODE} RANK=5 WORLD_SIZE=8", 5, 8, 4),
        (OPEN_MPI, 3, 8, 2),
        (f"{ONE_A_NODE} {OPEN_MPI}", 3, 8, 2),
        (f"{SBATCH} PMI_RANK=3 PMI_SIZE=8 MPI_LOCALNRANKS=2", 3, 8, 2),
        ("MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_LOCAL_SIZE=2", 3, 8, 2),
        (LIGHTNING_CHILD, 0, 1, 2),
        (f"{ONE_A_NODE} {LIGHTNING_CHILD} WORLD_SIZE=8", 1, 2, 4),
    ],
)
def test_each_launchers_variables(export, variables, rank, world_size, local):
    export(variables)
    assert (find_rank(None, None), local_world_size()) == ((rank, world_size), local)


def test_an_srun_that_is_typed_in_a_slurm_terminal_has_ranks(export):
    terminal = pty.openpty()
    for stdin, expected in ((terminal[1], (0, 1)), (subprocess.DEVNULL, (0, 8))):
        with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
            export(f"{SRUN} SLURM_PTY_PORT=1 SLURM_TASK_PID={task.pid}")
            found = find_rank(None, None)
            task.kill()
        assert found == expected
    for end in terminal:
        os.close(end)


def test_the_tasks_of_an_srun_share_an_epoch(toys, export):
    rows = []
    for rank in range(8):
        export(f"{SRUN} SLURM_PROCID={rank}")
        with Loader(toys.grpc, "toy", 2) as loader:
            rows += [row for batch in loader for row in batch["index"][batch["valid"]]]
    assert sorted(rows) == list(range(22))


def test_lightnings_child_sees_what_its_parent_saw_before_fit(toys, export, monkeypatch):
    with Loader(toys.grpc, "toy", 4) as loader:
        parents = len(loader), loader.state_dict(), loader.peek()["name"]
        export(LIGHTNING_CHILD)
        assert (len(loader), loader.state_dict(), loader.peek()["name"]) == parents
        for name in ("lightning", "lightning_fabric", "pytorch_lightning"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        with pytest.raises(batchwell.Error, match="no rank"):  # nothing would ever give it one
            next(iter(loader))
        monkeypatch.setitem(sys.modules, "lightning", sys)
        assert len(list(loader)) == 6
