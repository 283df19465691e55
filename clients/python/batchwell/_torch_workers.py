"""Keeps a loader that runs in the workers of a torch DataLoader from repeating data.

The dataset around the loader may split the stream, unseen from here. Splitting it here too would
then lose data, so what may repeat is refused.
"""

import sys

from batchwell.wire.errors import InvalidInput
from batchwell.wire.messages import Request


def check(request: Request, has_own_rank: bool, has_chosen_epoch: bool) -> None:
    """`has_own_rank`: the loader was made in this process, and given a rank."""
    # A process that has not imported torch is no worker.
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if not (get_worker_info and (worker := get_worker_info())):
        return
    count = worker.num_workers
    trainers, left_over = divmod(request.world_size, count)
    is_dealt = not left_over and worker.id in (request.rank % count, request.rank // trainers)
    if count > 1 and not (has_own_rank and is_dealt):
        raise InvalidInput(
            f"this loader runs in each of {count} workers of a torch DataLoader, so every batch "
            f"would arrive {count} times. Iterate the loader directly, as it prefetches by itself; "
            "or use num_workers=0; or make it in each worker, with "
            "rank=rank * num_workers + worker.id and world_size=world_size * num_workers"
        )
    if request.shuffle and not has_chosen_epoch:
        raise InvalidInput(
            "this loader runs in a worker of a torch DataLoader, and what it counts there is lost "
            f"with the worker, so each new worker would repeat epoch {request.epoch}. Call "
            "set_epoch() before each pass, or iterate the loader directly"
        )
