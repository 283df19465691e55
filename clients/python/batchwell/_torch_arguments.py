"""Reads torch's DataLoader arguments for a loader that has an address in place of its dataset."""

import inspect
from typing import Any

import torch

from batchwell.wire.errors import InvalidInput

_POSITIONS = list(inspect.signature(torch.utils.data.DataLoader.__init__).parameters)[2:]
# They tune torch's own workers, and change no batch.
_NEEDLESS = (
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "pin_memory_device",
    "in_order",
)
_REFUSED = {
    "sampler": "remove it. The loader takes its rank's share by itself and has set_epoch(); "
    "subset= chooses rows, and the pipeline's 'balance' weighs them",
    "batch_sampler": "give batch_size, or group the rows with a recipe such as 'buckets'",
    "collate_fn": "code never crosses a socket, so name it in a pipelines file, as the source's "
    "'collate'",
    "worker_init_fn": "do that work in the function that makes the dataset. Workers seed all "
    "random generators by themselves",
    "generator": "pass seed=, the same on every rank",
}


def in_place_of_a_dataset(positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """With torch's order and defaults. `positional` are those after the address."""
    by_position = dict(zip(_POSITIONS, positional, strict=False))
    for name in by_position.keys() & keywords.keys():
        raise TypeError(f"DataLoader got multiple values for argument {name!r}")
    arguments = {"batch_size": 1, "shuffle": False} | by_position | keywords
    if arguments.get("timeout") == 0:  # torch's default
        del arguments["timeout"]
    return arguments


def for_loader(arguments: dict[str, Any]) -> dict[str, Any]:
    """The same without those that only torch's loader has."""
    arguments = {key: value for key, value in arguments.items() if key not in _NEEDLESS}
    for name, advice in _REFUSED.items():
        value = arguments.pop(name, None)
        if value is not None and value is not torch.utils.data.default_collate:
            raise InvalidInput(f"a loader of a pipeline takes no {name}; {advice}")
    if (workers := arguments.pop("num_workers", None)) is not None:
        arguments.setdefault("workers", workers or 1)
    return arguments
