"""The loader for PyTorch, over a dataset object or a pipeline."""

import abc
import os
from typing import Any, TypeVar

from batchwell._batches import Finisher
from batchwell._feed import Delivery
from batchwell._loader import Loader
from batchwell.wire.addresses import Target
from batchwell.wire.errors import InvalidInput

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "batchwell.torch needs PyTorch; install it, or use batchwell.Loader for numpy arrays",
        name="torch",
    ) from error

from batchwell._dataset.loader import DatasetLoader
from batchwell._devices import TensorFinisher, choose_gpu
from batchwell._torch_arguments import for_loader, in_place_of_a_dataset

__all__ = ["DataLoader", "PipelineLoader"]

T_co = TypeVar("T_co", covariant=True)


class DataLoader(DatasetLoader[T_co], metaclass=abc.ABCMeta):
    """Stands in for torch's DataLoader, with the same arguments; see docs/dataset-objects.md.

    With an address or a pipelines file in place of the dataset, it gives a PipelineLoader.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls is not DataLoader:
            return super().__new__(cls)
        if _names_a_pipeline(arguments, keywords):
            return PipelineLoader(*arguments, **keywords)
        if isinstance(arguments[0] if arguments else keywords.get("dataset"), str | os.PathLike):
            target = arguments[0] if arguments else keywords.pop("dataset")
            return PipelineLoader(target, **in_place_of_a_dataset(arguments[1:], keywords))
        return super().__new__(cls)


def _names_a_pipeline(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """A list of texts can be a dataset, as well as the addresses of gateways."""
    second = arguments[1] if len(arguments) > 1 else None
    return isinstance(second, str) or "pipeline" in keywords or "target" in keywords


@DataLoader.register
class PipelineLoader(Loader):
    """Gives a pipeline's batches as tensors. Takes Loader's arguments, `device` and `pin_memory`.

    It is no subclass of torch's DataLoader, which frameworks would shard a second time.
    """

    batch_sampler = None

    def __init__(
        self,
        target: Target,
        pipeline: str | None = None,
        batch_size: int | None = None,
        *,
        device: str | int | torch.device | None = None,
        pin_memory: bool = False,
        **arguments: Any,
    ) -> None:
        super().__init__(target, pipeline, batch_size, **for_loader(arguments))
        try:
            self._device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise InvalidInput(f"device={device!r} is not a torch device: {error}") from None
        self._pin_memory = pin_memory

    def _make_finisher(self) -> Finisher:
        pin = self._pin_memory and torch.cuda.is_available()
        device = None if self._device and self._device.type == "cpu" else self._device
        return TensorFinisher(self._columns, self._normalize, device, pin, choose_gpu(device, pin))

    def _present(self, delivery: Delivery) -> Any:
        return super()._present(delivery._replace(batch=delivery.batch.receive()))
