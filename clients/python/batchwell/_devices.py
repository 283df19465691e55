"""Turns a decoded batch into torch tensors, and carries them to a device.

Only the trainer's thread calls torch. From the prefetch thread a call could abort the process on
MPS, spoil the capture of a CUDA graph, or start a second team of OpenMP threads.
"""

import collections
import contextlib
import functools
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from batchwell._batches import Finisher
from batchwell._origins import Origins
from batchwell.wire.batch import Array, Envelope, Normalization, Tensor
from batchwell.wire.decode import map_leaves, scale_and_offset
from batchwell.wire.errors import InvalidInput


class _Block(NamedTuple):
    """Pinned memory, as bytes."""

    tensor: torch.Tensor
    array: Array

    @classmethod
    def of(cls, size: int) -> "_Block":
        size = 1 << max(size - 1, 0).bit_length()  # what torch would take for it anyway
        tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return cls(tensor, tensor.numpy())


@dataclass
class _Parcel:
    """One array of a batch."""

    data: Array
    normalization: Normalization | None  # what is left to do
    travels: bool
    needs_pinning: bool
    block: _Block | None = None

    def pin_into(self, block: _Block) -> None:
        if self.data.nbytes <= block.array.nbytes:
            pinned = block.array[: self.data.nbytes].view(self.data.dtype).reshape(self.data.shape)
            np.copyto(pinned, self.data)
            self.data, self.block = pinned, block

    def tensor(self) -> torch.Tensor:
        if self.needs_pinning and self.block is None:
            self.pin_into(_Block.of(self.data.nbytes))
        plain = torch.from_numpy(self.data)
        if self.block is None:
            return plain
        # Only through a view of its own tensor does torch keep the block until a copy has ended.
        return self.block.tensor[: self.data.nbytes].view(plain.dtype).view(plain.shape)


@dataclass(frozen=True)
class TensorFinisher(Finisher):
    device: torch.device | None  # never the CPU
    pin: bool  # what stays in main memory
    gpu: int | None
    # Pinned blocks that the trainer's thread provides for the prefetch thread: a list for a batch.
    spares: collections.deque[list[_Block]] = field(
        default_factory=lambda: collections.deque(maxlen=2), compare=False
    )
    # Weak, since a shipment that is dropped must free its memory.
    unsent: "collections.deque[weakref.ref[Shipment]]" = field(
        default_factory=collections.deque, compare=False
    )

    @property
    def normalizes_while_decoding(self) -> bool:
        # On its way to a device an image stays uint8, a quarter of the bytes.
        return self.normalize and self.device is None

    @property
    def sends_to_gpu(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    def __call__(self, envelope: Envelope) -> "Shipment":
        origins = Origins.of(envelope.origins, self.columns) if envelope.origins else None
        shipment = Shipment(self, super().__call__(envelope), origins)
        if self.spares:
            shipment.pin_into(self.spares.popleft())
        self.unsent.append(weakref.ref(shipment))
        return shipment

    def convert(self, tensor: Tensor) -> _Parcel:
        travels = self.device is not None and not tensor.host
        normalization = tensor.normalization if self.normalize else None
        needs_pinning = self.sends_to_gpu if travels else self.pin
        return _Parcel(cast(Array, tensor.data), normalization, travels, needs_pinning)


class Shipment:
    """A batch on its way from the prefetch thread to the trainer."""

    def __init__(self, finisher: TensorFinisher, parcels: Any, origins: Origins | None) -> None:
        self._origins = origins
        self._finisher, self._batch, self._is_sent = finisher, parcels, False
        leaves: list[Any] = []
        map_leaves(parcels, leaves.append)
        self._to_pin = [leaf for leaf in leaves if isinstance(leaf, _Parcel) and leaf.needs_pinning]
        self._blocks: list[_Block] = []
        self._on_gpu: list[torch.Tensor] = []
        self._done: torch.cuda.Event | None = None

    def pin_into(self, blocks: list[_Block]) -> None:
        self._blocks = blocks  # so that those which are too small are freed on the trainer's thread
        for parcel, block in zip(self._to_pin, blocks, strict=False):
            parcel.pin_into(block)

    def receive(self) -> Any:
        """Call this on the trainer's thread. It makes that thread's stream wait, not the CPU."""
        self._send()
        if self._done is not None:
            stream = torch.cuda.current_stream(self._finisher.gpu)
            stream.wait_event(self._done)
            for tensor in self._on_gpu:
                # Or the side stream could take the memory back while a queued step still needs it.
                tensor.record_stream(stream)
            if self._finisher.unsent and (following := self._finisher.unsent[0]()):
                following._send()  # it crosses while this batch's step runs
        return self._origins.restore(self._batch) if self._origins else self._batch

    def _send(self) -> None:
        if self._is_sent:
            return
        finisher = self._finisher
        with contextlib.ExitStack() as stack:
            if finisher.gpu is not None:
                stack.enter_context(torch.cuda.device(finisher.gpu))
                finisher.spares.append([_Block.of(each.data.nbytes) for each in self._to_pin])
            if finisher.sends_to_gpu:
                stream = _side_stream(finisher.gpu)
                stack.enter_context(torch.cuda.stream(stream))
                self._done = torch.cuda.Event()
                stack.callback(self._done.record, stream)
            self._batch = map_leaves(self._batch, self._unpack)
        finisher.unsent.popleft()  # batches are sent in their order
        self._is_sent, self._to_pin, self._blocks = True, [], []

    def _unpack(self, parcel: Any) -> Any:
        if not isinstance(parcel, _Parcel):
            return parcel
        result = self._place(parcel)
        if parcel.normalization:
            scale, offset = (
                self._place(replace(parcel, data=values.reshape(-1, 1, 1), block=None))
                for values in scale_and_offset(parcel.normalization)
            )
            result = result.float().mul_(scale).add_(offset)
        if result.is_cuda:
            self._on_gpu.append(result)
        return result

    def _place(self, parcel: _Parcel) -> torch.Tensor:
        tensor = parcel.tensor()
        if not parcel.travels:
            return tensor
        return tensor.to(self._finisher.device, non_blocking=self._finisher.sends_to_gpu)


def choose_gpu(device: torch.device | None, pin: bool) -> int | None:
    if device is None or device.type != "cuda":
        return torch.cuda.current_device() if pin else None
    if not torch.cuda.is_available():
        raise InvalidInput(f"device={str(device)!r}, but torch finds no CUDA device")
    return torch.cuda.current_device() if device.index is None else device.index


@functools.cache
def _side_stream(gpu: int) -> "torch.cuda.Stream":
    """One for all passes and loaders, since torch caches memory for each stream apart."""
    return torch.cuda.Stream(gpu)
