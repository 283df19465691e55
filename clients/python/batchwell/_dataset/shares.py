"""How a loader's samplers split the data over ranks."""

from typing import Any

import torch

from batchwell._dataset.snapshots import samplers_of
from batchwell.wire.errors import InvalidInput

# The samplers that frameworks put around the user's, and how to keep them from it.
_WRAPPERS = {
    "BatchSamplerShard": "leave the loader out of accelerator.prepare",
    "DistributedSamplerWrapper": "give Lightning use_distributed_sampler=False",
    "UnrepeatedDistributedSamplerWrapper": "give Lightning use_distributed_sampler=False",
}


def samplers_share(loader: Any) -> tuple[int, int] | None:
    """The rank and the number of ranks for which a sampler splits the data, if one does."""
    return next(filter(None, map(_share, samplers_of(loader).values())), None)


def share_of(loader: Any) -> tuple[int, int]:
    """It only tells states apart, and never splits data."""
    if share := samplers_share(loader):
        return share
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def refuse_second_split(loader: Any) -> None:
    shares = ((type(each).__name__, _share(each)) for each in samplers_of(loader).values())
    splitting = [name for name, share in shares if share and share[1] > 1]
    if len(splitting) > 1 and (advice := _WRAPPERS.get(splitting[0])):
        raise InvalidInput(
            f"the loader's {splitting[1]} splits the data over the ranks, and {splitting[0]} would "
            f"split each share again, so many rows would never be seen; remove that sampler and "
            f"pass shuffle=True, or {advice}"
        )


def _share(sampler: Any) -> tuple[int, int] | None:
    for names in (("rank", "num_replicas"), ("process_index", "num_processes")):
        rank, ranks = (getattr(sampler, name, None) for name in names)
        if type(rank) is int and type(ranks) is int:
            return rank, ranks
    return None
