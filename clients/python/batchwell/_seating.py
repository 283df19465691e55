"""Which gateway a rank reads from. Each rank works it out alone, and all come to one plan."""

import functools
import os
import socket
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from batchwell._gateways import Gateway
from batchwell.wire.messages import Request

# Alike in all ranks of a job. They keep the jobs of a sweep from choosing the same gateways.
_JOB_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PMIX_NAMESPACE")


class Seat(NamedTuple):
    job: str
    rank: int
    ranks: int


def seat_of(request: Request, trainer: str) -> Seat:
    if request.world_size == 1:
        return Seat(trainer, 0, 1)
    is_all_here = os.environ.get("LOCAL_WORLD_SIZE") == str(request.world_size)
    machine = socket.gethostname() if is_all_here else os.environ.get("MASTER_ADDR")
    launch = [machine, *map(os.environ.get, _JOB_VARIABLES)]
    job = repr((request.pipeline, request.split, request.seed, launch))
    return Seat(job, request.rank, request.world_size)


@functools.lru_cache(16)
def preferences(seat: Seat, gateways: tuple[Gateway, ...]) -> tuple[Gateway, ...]:
    """The rank's own gateway, and then those that it falls back on.

    The ranks of a gateway that fails are spread over the others as evenly as the job was.
    """
    left = {repr(gateway).encode(): gateway for gateway in gateways if not gateway.is_spare}
    order = []
    while len(left) > 1:
        plan = _plan(seat.job, seat.ranks, list(left))
        order.append(left.pop(own := plan[seat.rank]))
        seat = Seat(f"{_hash(seat.job)}{own!r}", plan[: seat.rank].count(own), plan.count(own))
    return (*order, *left.values(), *(gateway for gateway in gateways if gateway.is_spare))


def _plan(job: str, ranks: int, names: list[bytes]) -> list[bytes]:
    """Rendezvous hashing with equal loads, so that a gateway more or less moves few ranks."""
    least, larger = divmod(ranks, len(names))
    loads, plan = dict.fromkeys(names, 0), []  # of those that have room
    for rank in range(ranks):
        chosen = max(loads, key=functools.partial(xxh3_64_intdigest, seed=_hash(f"{job}{rank}")))
        plan.append(chosen)
        loads[chosen] += 1
        larger -= loads[chosen] > least
        if loads[chosen] >= least:
            loads = {name: load for name, load in loads.items() if load < least + bool(larger)}
    return plan


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="backslashreplace"))
