"""Joins a loader to Hugging Face Accelerate, whose own `prepare` passes it through untouched."""

import functools
import importlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from batchwell._ranks import accelerate_rank
from batchwell.torch import DataLoader, PipelineLoader
from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput

__all__ = ["PreparedLoader", "prepare"]


def prepare(accelerator: Any, loader: Any, *, checkpoint: bool = True) -> Any:
    """Returns the loader to iterate in place of `loader`.

    Its batches are on the accelerator's device, an epoch's last one ends an accumulation of
    gradients, `gather_for_metrics` gives each valid row once, and `save_state` and `load_state`
    cover its position unless `checkpoint` is false.
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if isinstance(loader, DataLoader) and not isinstance(loader, PipelineLoader):
        prepared = accelerator.prepare(loader)  # Accelerate knows how to split a dataset
        if checkpoint and not accelerator.use_stateful_dataloader:
            accelerator.register_for_checkpointing(prepared)
        return prepared
    if not isinstance(loader, PipelineLoader):
        raise InvalidInput(
            f"prepare takes a batchwell.torch.DataLoader, not a {type(loader).__module__}."
            f"{type(loader).__name__}; give models, optimizers and torch's loaders to "
            "accelerator.prepare"
        )
    if accelerator.split_batches:
        raise InvalidInput(
            "the accelerator has split_batches=True, but a loader's batch_size is for each "
            "process; turn it off, and divide batch_size by accelerator.num_processes"
        )
    is_follower = False
    if loader._shard and loader._rank is None and loader._world_size is None:
        loader._rank, loader._world_size = accelerate_rank(accelerator)
        is_follower = accelerator.process_index % (accelerator.num_processes // loader._world_size)
    if accelerator.device_placement and loader._device is None:
        loader._device = accelerator.device
    if checkpoint:
        accelerator.register_for_checkpointing(loader)
    # Accelerate only cuts repeats off the end of an epoch, and ours are spread over the processes.
    accelerator.gather_for_metrics = functools.partial(_gather_valid_rows, accelerator)
    return PreparedLoader(loader, accelerator.gradient_state, bool(is_follower))


class PreparedLoader:
    """Has the members of the loader that it wraps, and tells Accelerate where an epoch ends."""

    def __init__(self, loader: PipelineLoader, gradient_state: Any, is_follower: bool) -> None:
        self._loader, self._gradient_state = loader, gradient_state
        self._is_follower = is_follower  # an earlier process gets the same batches

    def __iter__(self) -> Iterator[Any]:
        # Accelerate has no public way to follow a loader that it did not make.
        active = _ActivePass()
        self._gradient_state._add_dataloader(active)
        try:
            for batch in self._loader:
                active.end_of_dataloader = self._loader._progress.gave_last_batch
                active.counts = [row and not self._is_follower for row in self._loader._valid]
                yield batch
                del batch  # or its memory would be held while the next is awaited
        finally:
            self._gradient_state._remove_dataloader(active)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> "PreparedLoader":
        return self

    def __exit__(self, *_: object) -> None:
        self._loader.close()

    def __repr__(self) -> str:
        return f"PreparedLoader({self._loader!r})"


class _ActivePass:
    """What Accelerate's GradientState reads of the loader that is being iterated."""

    remainder = 0  # so Accelerate cuts nothing off

    def __init__(self) -> None:
        self.end_of_dataloader = False
        self.counts: list[bool] = []  # for each row of the current batch: whether it is scored


def _gather_valid_rows(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    gathered = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    active = accelerator.gradient_state.active_dataloader
    if not isinstance(active, _ActivePass):
        return gathered
    own = torch.tensor(active.counts, dtype=torch.uint8, device=accelerator.device)
    counts = accelerator.gather(own).bool().cpu().numpy()
    if counts.all():
        return gathered
    utils = importlib.import_module("accelerate.utils")
    try:
        # The test by which Accelerate chooses between gathering tensors and gathering objects.
        utils.recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if not use_gather_object:
        return utils.recursively_apply(_kept, gathered, counts)
    if not isinstance(input_data, tuple | Mapping):
        return _kept(gathered, counts)
    if accelerator.num_processes > 1:  # Accelerate has strung its members together
        raise InvalidInput(
            "gather_for_metrics cannot tell the rows apart in a tuple or dict that holds more "
            "than tensors; gather each member by itself"
        )
    if isinstance(gathered, Mapping):
        return {key: _kept(column, counts) for key, column in gathered.items()}
    return utils.honor_type(gathered, (_kept(column, counts) for column in gathered))


def _kept(column: Any, counts: Array) -> Any:
    """What has no item for each row, such as a mean loss, stays as it is."""
    if isinstance(column, np.ndarray | torch.Tensor) and column.shape[:1] == counts.shape:
        return column[counts]
    if isinstance(column, list) and len(column) == len(counts):
        return list(itertools.compress(column, counts))
    return column
