"""Stacks a batch's tensors straight onto the shelf, in place of torch's fresh shared memory."""

from collections.abc import Iterable
from typing import Any

import torch

from batchwell._dataset.shelf import SMALLEST, Shelf


class Stacker:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._stacks: dict[Any, tuple[torch.Tensor, tuple[torch.Tensor, ...]]] = {}  # with rows

    def clear(self) -> None:
        self._stacks = {}

    def gather(self, dataset: Any, indices: Iterable[Any]) -> list[Any]:
        """Moves each sample's large tensors to their rows while the processor's cache has them.

        Their memory then serves the next sample, which is quicker than a batch's worth of it.
        """
        self.clear()
        indices = list(indices)
        samples, moved = [dataset[index] for index in indices[:2]], 0
        keys = _keys_to_move(*samples) if len(indices) > 2 else []
        for index in indices[2:]:
            if keys and self._shelf.is_free():
                if not moved:
                    self._begin_stacks(samples[0], keys, len(indices))
                samples[moved:] = [self._moved(samples[n], n) for n in range(moved, len(samples))]
                moved = len(samples)
            samples.append(dataset[index])
        if moved:
            samples[-1] = self._moved(samples[-1], moved)
        return samples

    def stack(self, tensors: list[torch.Tensor], **_: Any) -> torch.Tensor:
        """Stands in for torch's collation of tensors."""
        first = tensors[0]
        if first.is_nested or first.layout != torch.strided:
            raise RuntimeError(
                "the default collate_fn cannot stack nested or sparse tensors; pass your own"
            )
        for stack, rows in self._stacks.values():
            if list(map(id, rows)) == list(map(id, tensors)):
                return stack
        if first.nbytes * len(tensors) < SMALLEST or not all(_is_like(t, first) for t in tensors):
            return torch.stack(tensors)
        return torch.stack(tensors, out=self._empty_stack(first, len(tensors)))

    def _begin_stacks(self, sample: Any, keys: list[Any], count: int) -> None:
        for key in keys:
            if (stack := self._empty_stack(_parts(sample)[key], count)) is not None:
                self._stacks[key] = stack, stack.unbind()

    def _empty_stack(self, row: torch.Tensor, count: int) -> torch.Tensor | None:
        if (memory := self._shelf.lend(row.nbytes * count)) is None:
            return None
        return torch.from_numpy(memory).view(row.dtype).view(count, *row.shape)

    def _moved(self, sample: Any, number: int) -> Any:
        parts = _parts(sample)
        for key, (_, rows) in self._stacks.items():
            if _is_like(parts.get(key), rows[number]):
                parts[key] = rows[number].copy_(parts[key])
        if type(sample) in (tuple, list):
            return type(sample)(parts.values())
        return parts if type(sample) is dict else parts[None]


def _keys_to_move(first: Any, second: Any) -> list[Any]:
    """Not those of a buffer that the dataset refills, of which torch gives the last content."""
    others = _parts(second)
    return [
        key
        for key, part in _parts(first).items()
        if _is_plain(part) and part.nbytes >= SMALLEST
        if _is_like(others.get(key), part) and others[key].data_ptr() != part.data_ptr()
    ]


def _parts(sample: Any) -> dict[Any, Any]:
    if type(sample) in (tuple, list):
        return dict(enumerate(sample))
    return dict(sample) if type(sample) is dict else {None: sample}


def _is_plain(value: Any) -> bool:
    """Whether stacking it into given memory is the same as stacking it."""
    if type(value) is not torch.Tensor or value.is_nested or value.layout != torch.strided:
        return False
    return value.is_cpu and not (value.is_quantized or value.requires_grad)


def _is_like(value: Any, other: torch.Tensor) -> bool:
    return _is_plain(value) and (value.dtype, value.shape) == (other.dtype, other.shape)
