"""The loader for PyTorch: the same batches, as tensors."""

import contextlib
from dataclasses import dataclass
from typing import Any

from batchwell._batches import Finisher
from batchwell._errors import InvalidInput
from batchwell._loader import Loader
from batchwell._transport import Target
from batchwell._wire.batch import Envelope, Tensor
from batchwell._wire.decode import scale_and_offset

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "batchwell.torch needs PyTorch; install it, or use batchwell.Loader for numpy arrays",
        name="torch",
    ) from error

__all__ = ["DataLoader"]


class DataLoader(Loader):
    """Takes Loader's arguments, plus `device` and `pin_memory`.

    It is no subclass of torch's DataLoader, which frameworks would shard a second time.
    """

    batch_sampler = None

    def __init__(
        self,
        target: Target,
        pipeline: str,
        batch_size: int,
        *,
        device: str | int | torch.device | None = None,
        pin_memory: bool = False,
        **arguments: Any,
    ) -> None:
        super().__init__(target, pipeline, batch_size, **arguments)
        try:
            self._device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise InvalidInput(f"device={device!r} is not a torch device: {error}") from None
        self._pin_memory = pin_memory

    def _make_finisher(self) -> Finisher:
        device, gpu = self._device, -1
        on_gpu = device is not None and device.type == "cuda"
        if on_gpu and not torch.cuda.is_available():
            raise InvalidInput(f"device={str(device)!r}, but torch finds no CUDA device")
        pin = self._pin_memory and torch.cuda.is_available()
        if on_gpu or pin:  # read here, since the prefetch thread's current device would be 0
            chosen = device.index if device is not None and on_gpu else None
            gpu = torch.cuda.current_device() if chosen is None else chosen
        return _TensorFinisher(self._columns, self._normalize, device, pin, gpu)


@dataclass(frozen=True)
class _TensorFinisher(Finisher):
    device: torch.device | None
    pin: bool
    gpu: int  # -1 for none

    def __call__(self, envelope: Envelope) -> Any:
        with torch.cuda.device(self.gpu) if self.gpu >= 0 else contextlib.nullcontext():
            return super().__call__(envelope)

    @property
    def normalizes_while_decoding(self) -> bool:
        # On its way to a device an image stays uint8, a quarter of the bytes.
        return self.normalize and self.device is None

    def convert(self, tensor: Tensor) -> torch.Tensor:
        result = torch.from_numpy(tensor.data)
        if self.pin:
            result = result.pin_memory()
        if self.device is not None and not tensor.host:
            result = result.to(self.device, non_blocking=self.pin)
        if self.normalize and tensor.normalization:
            scale, offset = (
                torch.from_numpy(values).to(result.device).view(-1, 1, 1)
                for values in scale_and_offset(tensor.normalization)
            )
            result = result.float().mul_(scale).add_(offset)
        return result
