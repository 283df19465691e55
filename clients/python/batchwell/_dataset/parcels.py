"""Pickles a batch or its indices, whatever their types, between a worker and its own trainer."""

import functools
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from batchwell._dataset.shelf import SMALLEST, Shelf, Spot


class _Pickler(pickle.Pickler):
    addresses: Mapping[int, int] | None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and not vars(value):
            return reduce_tensor(value)
        if isinstance(value, torch.Tensor):
            return _reduce_subclass(value)
        if type(value) is np.ndarray and not value.flags.writeable:  # torch's arrive writable
            return value.copy("K").__reduce_ex__(5)
        if not isinstance(value, type):
            return NotImplemented
        if self.addresses is not None and id(value) in self.addresses:
            return _class_at, (self.addresses[id(value)], value.__qualname__)
        if self.addresses is None and not _is_importable(value):
            return _class_at, (id(value), value.__qualname__)
        return NotImplemented


def pack(
    batch: Any, shelf: Shelf | None, addresses: Mapping[int, int] | None
) -> tuple[bytes, list[Spot]]:
    """`addresses` has the trainer's `id` for that of each class which was copied to this process.

    A fork needs none, since its classes lie where the trainer's do.
    """
    spots: list[Spot] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if shelf is None or (data := buffer.raw()).nbytes < SMALLEST:
            return True
        spots.append(shelf.put(data))
        return False

    pickler = _Pickler(file := io.BytesIO(), 5, buffer_callback=stays_in_pickle)
    pickler.addresses = addresses
    pickler.dump(batch)
    return file.getvalue(), spots


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """torch's own way is slow, and would send all of the storage that a tensor is a slice of."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided
    if is_special or not tensor.is_cpu or not tensor.numel():
        return NotImplemented
    data = tensor.detach().resolve_conj().resolve_neg()
    if not (data.is_contiguous() or data.is_contiguous(memory_format=torch.channels_last)):
        data = data.clone()  # it has no gaps, and keeps the order of its dimensions
    flat = data.as_strided((data.numel(),), (1,)).view(torch.uint8).numpy()
    form = data.dtype, tuple(data.shape), data.stride(), tensor.requires_grad
    return _tensor, (pickle.PickleBuffer(flat.data), *form)


def _tensor(
    buffer: Any, dtype: torch.dtype, shape: Any, strides: Any, requires_grad: bool
) -> torch.Tensor:
    # Only through a view of its own tensor does torch keep pinned memory until a copy has ended.
    if isinstance(pinned := getattr(buffer, "base", None), torch.Tensor):
        flat = pinned.view(dtype)
    else:
        flat = torch.frombuffer(buffer, dtype=dtype)
    tensor = flat.as_strided(shape, strides).detach()
    return tensor.requires_grad_() if requires_grad else tensor


def _reduce_subclass(tensor: torch.Tensor) -> Any:
    kind = type(tensor)
    has_own_way = any(
        name in vars(base)
        for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]
        for name in ("__reduce_ex__", "__getstate__", "__slots__", "__torch_dispatch__")
    )
    if has_own_way or tensor.requires_grad or tensor.layout != torch.strided:
        return NotImplemented
    return _subclass, (kind, torch.Tensor.as_subclass(tensor, torch.Tensor), vars(tensor))


def _subclass(kind: Any, plain: torch.Tensor, attributes: dict[str, Any]) -> Any:
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _is_importable(kind: type) -> bool:
    """Not so if a function defined it, or a notebook's cell has been run again since."""
    found: Any = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is kind or kind.__module__ == "builtins"


@functools.lru_cache(256)  # it holds the class, so no other can take the address
def _class_at(address: int, name: str) -> type:
    subclasses: Callable[[type], list[type]] = type.__subclasses__
    waiting: list[type] = [object]
    seen: set[int] = set()
    while waiting:
        kind = waiting.pop()
        if id(kind) == address and kind.__qualname__ == name:
            return kind
        if id(kind) not in seen:
            seen.add(id(kind))
            waiting += subclasses(kind)
    raise pickle.UnpicklingError(
        f"a batch holds a {name}, whose class exists only in a worker; define it before the "
        "loader is iterated"
    )
