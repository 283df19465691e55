"""Finds a process's place among the trainers. Launchers set it late, so nothing is cached."""

import os
import sys

from batchwell._errors import InvalidInput


def environment_number(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value and not value.isdecimal():
        raise InvalidInput(f"the variable {name} is {value!r}; set it to a whole number")
    return int(value) if value else None


def _detected() -> tuple[int | None, int | None]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return environment_number("RANK"), environment_number("WORLD_SIZE")


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        found_rank, found_size = _detected()
        rank = found_rank if rank is None else rank
        world_size = (found_size or 1) if world_size is None else world_size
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
