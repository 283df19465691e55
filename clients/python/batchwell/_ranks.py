"""Finds a process's place among the trainers. Launchers set it late, so nothing is cached."""

import os
import re
import sys
from typing import Any, NamedTuple

from batchwell.wire.errors import InvalidInput

# The variables for the rank, the world size and the ranks on this machine. A launcher stands
# before those that it may run under.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_MVAPICH = ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")
_PMI = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # such as Slurm's batch script, and salloc's shell
_LIGHTNING = {"lightning", "lightning_fabric", "pytorch_lightning"}

# The (rank, world size) of each Lightning trainer that is running, the innermost last.
declared: dict[int, tuple[int, int]] = {}


class _Launch(NamedTuple):
    """What one launcher or framework says of this process."""

    rank: int | None = None
    size: int | None = None
    local_size: int | None = None


def find_rank(rank: int | None, world_size: int | None, for_pass: bool = False) -> tuple[int, int]:
    """Fills in what the user left out."""
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        found = _detected(for_pass)
        rank = found.rank if rank is None else rank
        world_size = (found.size or 1) if world_size is None else world_size
    if rank is None and world_size > 1:
        raise InvalidInput(
            f"the world size is {world_size} but there is no rank; pass rank=, set RANK, "
            "or pass shard=False to give this process everything"
        )
    if (rank or 0) >= world_size:
        raise InvalidInput(
            f"rank {rank} does not exist in a world size of {world_size}; "
            "pass a larger world_size= or set WORLD_SIZE"
        )
    return rank or 0, world_size


def local_world_size(world_size: int = 1) -> int:
    """How many trainer processes share this machine. If no launcher says, all of them may.

    `world_size` is the loader's, which counts where nothing else knows of other processes.
    """
    launches = _launches()
    everywhere = next((launch.size for launch in launches if launch.size), None)
    for launch in launches:
        if launch.local_size:
            # Each process of this launcher may have started several.
            each = everywhere // launch.size if everywhere and launch.size else 1
            return launch.local_size * max(each, 1)
    return max(everywhere or 1, world_size)


def accelerate_rank(accelerator: Any) -> tuple[int, int]:
    """Processes that hold one copy of the model between them are one rank, as in Accelerate."""
    deepspeed, megatron, layout = (
        getattr(accelerator, name, None)
        for name in ("deepspeed_plugin", "megatron_lm_plugin", "parallelism_config")
    )
    size = layout.tp_size * layout.cp_size if layout else 1
    if deepspeed:
        size *= deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size") or 1
    is_unknown = (layout and layout.non_data_parallel_size > size) or (
        megatron and megatron.tp_degree * megatron.pp_degree > 1
    )
    if is_unknown or accelerator.num_processes % size:
        raise InvalidInput(
            "processes that share one copy of the model need the same batches; give the "
            "loader the data-parallel rank= and world_size="
        )
    return accelerator.process_index // size, accelerator.num_processes // size


def environment_number(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value and not value.isdecimal():
        raise InvalidInput(f"the variable {name} is {value!r}; set it to a whole number")
    return int(value) if value else None


def _detected(for_pass: bool) -> _Launch:
    if declared:
        return _Launch(*next(reversed(declared.values())))
    accelerate = sys.modules.get("accelerate.state")
    if accelerate and accelerate.is_initialized():
        state = accelerate.AcceleratorState()
        if state.num_processes > 1:
            return _Launch(*accelerate_rank(state))
    launches = _launches()
    size = next((launch.size for launch in launches if launch.size), None)
    # Job scripts often export WORLD_SIZE, and leave the rank to the launcher.
    ranks = (launch.rank for launch in launches if launch.size in (None, size))
    rank = next((rank for rank in ranks if rank is not None), None)
    if rank is None and "NODE_RANK" in os.environ and (_LIGHTNING & {*sys.modules} or not for_pass):
        # Lightning runs the script again for each device. Until these processes have met, each
        # must see what the first one saw, which had no WORLD_SIZE.
        return next((launch for launch in launches if launch.rank is not None), _Launch())
    return _Launch(rank, size)


def _launches() -> list[_Launch]:
    launchers = [_TORCHRUN, _OPEN_MPI, _MVAPICH]
    is_typed = _is_in_slurm_terminal()
    if not is_typed or _PMI[2] in os.environ:  # srun sets PMI's rank too, but not this
        launchers.append(_PMI)
    return [
        _torch_distributed(),
        _jax(),
        *(_Launch(*map(environment_number, names)) for names in launchers),
        _Launch() if is_typed else _srun(),
    ]


def _torch_distributed() -> _Launch:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return _Launch(distributed.get_rank(), distributed.get_world_size())
    return _Launch()


def _jax() -> _Launch:
    """Asking JAX starts its backends, after which it could no longer join other processes."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state and state.client:
        return _Launch(state.process_id, state.num_processes)
    # The hosts of a TPU pod find each other without jax.distributed.
    started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    if started and started() and (jax := sys.modules["jax"]).process_count() > 1:
        return _Launch(jax.process_index(), jax.process_count())
    return _Launch()


def _srun() -> _Launch:
    """A batch script is task 0 of SLURM_NTASKS too, but runs alone, and in no ordinary step."""
    rank, step_size = map(environment_number, ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID", "")
    in_step = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP if step else bool(step_size)
    if rank is None or not (rank or in_step):
        return _Launch()
    return _Launch(rank, step_size or environment_number("SLURM_NTASKS"), _tasks_on_this_node())


def _tasks_on_this_node() -> int | None:
    """Slurm writes `4(x2),3` for two nodes of four tasks and one of three."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    node = environment_number("SLURM_NODEID") or 0
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return environment_number("SLURM_NTASKS_PER_NODE")


def _is_in_slurm_terminal() -> bool:
    """Under `srun --pty bash`, only task 0 has the terminal, so what is typed there runs alone."""
    if "SLURM_PTY_PORT" not in os.environ or environment_number("SLURM_PROCID"):
        return False
    # An srun that is typed there hands the variable on, but not the terminal.
    task = environment_number("SLURM_TASK_PID")
    try:
        return task != os.getpid() and os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:
        return True
