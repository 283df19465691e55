"""Stacks a batch's tensors straight onto the shelf, in place of torch's fresh shared memory."""

import sys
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
        indices, moved = list(indices), 0
        samples = [dataset[index] for index in indices[:1]]
        has_large = any(_is_large(part) for each in samples for part in _parts(each).values())
        for index in indices[1:]:
            while has_large and moved < len(samples) and self._shelf.is_free():
                self._move(samples, moved, len(indices))
                moved += 1
            samples.append(dataset[index])
        if moved:
            self._move(samples, moved, len(indices))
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

    def _empty_stack(self, row: torch.Tensor, count: int) -> torch.Tensor | None:
        if (memory := self._shelf.lend(row.nbytes * count)) is None:
            return None
        return torch.from_numpy(memory).view(row.dtype).view(count, *row.shape)

    def _move(self, samples: list[Any], number: int, count: int) -> None:
        """Not what the dataset keeps, since torch gives the content that it has at the end."""
        if _is_held_elsewhere(samples, number):
            return
        kind, parts = type(samples[number]), _parts(samples[number])
        samples[number] = None
        for key in parts:
            is_movable = _is_large(parts[key]) and not _is_held_elsewhere(parts, key)
            if is_movable and not _shares_memory(parts[key]):
                parts[key] = self._in_row(parts[key], key, number, count)
        if kind in (tuple, list):
            samples[number] = kind(parts.values())
        else:
            samples[number] = parts if kind is dict else parts[None]

    def _in_row(self, part: torch.Tensor, key: Any, number: int, count: int) -> torch.Tensor:
        if not number and (stack := self._empty_stack(part, count)) is not None:
            self._stacks[key] = stack, stack.unbind()
        if key in self._stacks and _is_like(part, row := self._stacks[key][1][number]):
            return row.copy_(part)
        return part


def _is_held_elsewhere(holder: Any, key: Any) -> bool:
    return sys.getrefcount(holder[key]) > 2  # the holder's, and the argument


def _shares_memory(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()  # which is one of its users
    is_torchs_own = storage.resizable()  # and not an array's, whose users cannot be counted
    return not is_torchs_own or torch._C._storage_Use_Count(storage._cdata) > 2


def _is_large(value: Any) -> bool:
    return _is_plain(value) and value.nbytes >= SMALLEST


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
