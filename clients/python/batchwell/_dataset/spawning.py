"""Starts a worker as a fresh interpreter, without running the user's script again."""

import collections
import contextlib
import io
import pickle
import sys
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from batchwell._dataset.making import Job, Task
from batchwell._dataset.parcels import reduce_tensor
from batchwell.wire.errors import InvalidInput


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Copies what cannot be imported, and shares tensors and pipes as multiprocessing does."""

    dispatch_table = collections.ChainMap(  # noqa: RUF012
        ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        cloudpickle.Pickler.dispatch_table,
    )

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.copied: dict[int, type] = {}

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.copied[id(value)] = value
        return reduced


class _TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            return reduce_tensor(value)
        return super().reducer_override(value)


def pack_task(task: Task) -> bytes:
    """An index too may be of a class that the script defines."""
    _TaskPickler(file := io.BytesIO(), 5).dump(tuple(task))
    return file.getvalue()


class Luggage:
    """It is packed while a process starts, as only then can locks and shared values be pickled."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __reduce__(self) -> Any:
        pickler = _Pickler(file := io.BytesIO())
        try:
            pickler.dump(self._job)
        except (pickle.PicklingError, TypeError) as error:
            raise InvalidInput(
                "workers that are not forked need a copy of the dataset, collate_fn and "
                f"worker_init_fn, and these cannot be pickled: {error}. Open files and connections "
                "in worker_init_fn or at first use, or pass num_workers=0"
            ) from error
        pickler.dump(dict(pickler.copied))
        return bytes, (file.getvalue(),)


def unpack(luggage: bytes) -> tuple[Job, dict[int, int]]:
    """Also gives the trainer's `id` for that of each class that came as a copy."""
    unpickler = pickle.Unpickler(io.BytesIO(luggage))
    job, copied = unpickler.load(), unpickler.load()
    return job, {id(kind): address for address, kind in copied.items()}


@contextlib.contextmanager
def script_hidden() -> Iterator[None]:
    """multiprocessing has a child run whatever file or module `__main__` names."""
    script = sys.modules["__main__"]
    stand_in = ModuleType("__main__")
    vars(stand_in).update(vars(script), __spec__=None, __file__=None)
    sys.modules["__main__"] = stand_in
    try:
        yield
    finally:
        sys.modules["__main__"] = script
