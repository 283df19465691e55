"""A pipeline's loader as the Trainer iterates it, to train or to evaluate."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from batchwell._transformers.inputs import Inputs
from batchwell.accelerate import prepare
from batchwell.torch import PipelineLoader
from batchwell.wire.batch import Array


class _Passes:
    def __init__(self, accelerator: Any, loader: PipelineLoader, inputs: Inputs) -> None:
        self._accelerator, self.loader, self._inputs = accelerator, loader, inputs
        self._prepared = prepare(accelerator, loader, checkpoint=False)
        self.dataset, self.batch_size = loader.dataset, loader.batch_size

    def __len__(self) -> int:
        return len(self.loader)


class Training(_Passes):
    state: dict[str, Any] | None = None  # noted at each batch, as an evaluation may move the loader
    batches_to_drop = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        dropped, self.batches_to_drop = self.batches_to_drop, 0
        for batch in itertools.islice(self._prepared, dropped, None):
            self.state = self.loader.state_dict()
            yield self._inputs(batch)
            del batch

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def steps_in(self, epoch: int) -> int:
        return self.loader._describe(self.loader._request(epoch)).steps


class Scoring(_Passes):
    """Only valid rows reach the model, so that its loss too counts each once."""

    has_loss = False  # which the Trainer gathers before all else of a step

    def __len__(self) -> int:
        return self.loader._describe(self.loader._request(0)).steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        loader, self._gathered_rows = self.loader, list[Array]()
        loader.set_epoch(0)  # so that every evaluation sees the same
        ranks = self._from_all([loader._request(0).rank]).ravel().tolist()
        # Processes that hold one copy of the model, or that do not shard, get the same rows.
        is_first = ranks.index(ranks[place := self._accelerator.process_index]) == place
        for batch in self._prepared:
            own = np.flatnonzero(loader._valid)
            rows = np.full(loader.batch_size, -1)
            rows[: len(own)] = np.asarray(loader._rows)[own] if is_first else -1
            self._rows = self._from_all(rows)
            self._gathered_rows.append(self._rows[self._rows >= 0])
            inputs = self._inputs(batch)
            if len(own) < len(loader._valid):
                # With no valid row it still runs the model, which may wait for all processes.
                inputs = _taken(inputs, own if len(own) else np.zeros(1, int), len(loader._valid))
            self._sizes = self._from_all([max(len(own), 1)])
            yield inputs
            del batch, inputs

    def gather(self, data: Any) -> Any:
        """Stands in for `gather_for_metrics`."""
        if self.has_loss:
            self.has_loss, data = False, data[:1].expand(int(self._sizes.max()))
        return recursively_apply(self._gather_rows, data)

    def order(self) -> tuple[Array, Array]:
        """The gathered rows in the loader's order, and where each was among those gathered."""
        rows = np.concatenate(self._gathered_rows)
        if subset := self.loader._template.subset_rows:
            distinct, places = np.unique(subset, return_index=True)
            order = np.argsort(places[np.searchsorted(distinct, rows)], kind="stable")
        else:
            order = np.argsort(rows, kind="stable")
        return rows[order], order

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, (processes, _), most = self._accelerator, self._rows.shape, self._sizes.max()
        padded = accelerator.pad_across_processes(tensor) if tensor.ndim else tensor
        gathered: torch.Tensor = accelerator.gather(padded.contiguous())
        if not tensor.ndim or len(gathered) != processes * most:  # it has no item for each row
            return gathered
        return gathered[torch.from_numpy(self._rows[:, :most] >= 0).ravel()]

    def _from_all(self, numbers: Any) -> Array:
        own = torch.as_tensor(numbers, dtype=torch.int64, device=self._accelerator.device)
        return np.asarray(self._accelerator.gather(own).cpu().reshape(-1, len(own)))


def _taken(value: Any, places: Array, among: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _taken(part, places, among) for key, part in value.items()}
    if isinstance(value, list | tuple) and len(value) == among:
        return [value[place] for place in places]
    if isinstance(value, list | tuple):
        return [_taken(part, places, among) for part in value]
    return value[places] if getattr(value, "shape", ())[:1] == (among,) else value


def in_order(value: Any, order: Array) -> Any:
    """Of what has an item for each gathered row."""
    return recursively_apply(
        lambda array: array[order] if array.shape[:1] == order.shape else array,
        value,
        test_type=lambda each: isinstance(each, np.ndarray),
    )
