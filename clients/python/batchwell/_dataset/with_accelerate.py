"""Keeps a dataset's loader at work when Accelerate prepares it.

`prepare` takes a DataLoader's arguments, splits its sampler over the ranks, and builds torch's own
loader from that. It has no hook, so its method is wrapped. Other loaders pass through untouched.
"""

import functools
import inspect
import sys
from typing import Any

import torch

from batchwell._dataset.course import epochs_of


def stay_on_when_prepared(kind: type) -> None:
    accelerator: Any = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)
    if accelerator is None or hasattr(accelerator.prepare_data_loader, "batchwell"):
        return
    prepare = accelerator.prepare_data_loader

    @functools.wraps(prepare)
    def prepare_data_loader(self: Any, data_loader: Any, *arguments: Any, **keywords: Any) -> Any:
        prepared = prepare(self, data_loader, *arguments, **keywords)
        if isinstance(data_loader, kind):
            take_over(prepared, kind)
        return prepared

    prepare_data_loader.batchwell = True  # type: ignore[attr-defined]
    accelerator.prepare_data_loader = prepare_data_loader


def take_over(prepared: Any, kind: type) -> None:
    """Has a loader of this kind do the work inside one that Accelerate has made."""
    if type(prepared).__name__ == "DataLoaderShard" and not isinstance(prepared, kind):
        loader = prepared.base_dataloader = _made_like(prepared.base_dataloader, kind)
        loader._course.batches_ahead = 1
        prepared.state_dict = loader.state_dict
        prepared.load_state_dict = functools.partial(_load_state_dict, prepared)
        prepared.set_epoch = functools.partial(_set_epoch, prepared)
        prepared._update_state_dict = _note_nothing


def _made_like(theirs: Any, kind: type) -> Any:
    names = inspect.signature(torch.utils.data.DataLoader.__init__).parameters.keys()
    left_out = {"self", "shuffle", "sampler", "batch_size", "drop_last"}
    if isinstance(theirs.dataset, torch.utils.data.IterableDataset):
        left_out = {"self", "shuffle", "sampler", "batch_sampler"}
    elif theirs.batch_size is not None or theirs.batch_sampler is None:
        left_out = {"self", "shuffle", "batch_sampler"}
    return kind(**{name: getattr(theirs, name) for name in names - left_out})


def _note_nothing() -> None:
    """Accelerate would take a whole state at each batch."""


def _set_epoch(prepared: Any, epoch: int) -> None:
    if epoch != prepared.iteration:  # else Accelerate may be the caller, as at each pass's start
        prepared.base_dataloader._course.choose_epoch(epoch)
    type(prepared).set_epoch(prepared, epoch)


def _load_state_dict(prepared: Any, state: dict[str, Any], strict: bool = True) -> None:
    prepared.base_dataloader.load_state_dict(state, strict)
    # A pass gives this to the samplers. It is behind the loader's epoch if passes were cut short.
    own = epochs_of(prepared.base_dataloader) if state["is_under_way"] else []
    prepared.iteration = own[0] if own else state["epoch"]
