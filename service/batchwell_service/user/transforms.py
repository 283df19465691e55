"""The functions that `transforms:` lists."""

import copy
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchwell._errors import InvalidInput
from batchwell_service.collation import is_picture, is_torch_tensor
from batchwell_service.registry import find_callable
from batchwell_service.user.errors import call


class BoundTransform(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: Mapping[str, Any]

    def apply(self, sample: Any, rng: np.random.Generator, place: str) -> Any:
        what = f"the transform {self.name} on {place}"
        result = call(what, self.function, sample, rng, **self.args)
        if result is None:
            raise InvalidInput(f"{what} returned None; make it return the sample")
        return result


def bind_transform(name: str, args: Mapping[str, Any], folder: Path, where: str) -> BoundTransform:
    function = find_callable(name, folder, where)
    try:
        inspect.signature(function).bind(None, None, **args)
    except TypeError as error:
        raise InvalidInput(
            f"{where}: {name!r} must take (sample, rng) and its 'args': {error}"
        ) from None
    except ValueError:  # compiled functions may have no signature
        pass
    return BoundTransform(name, function, args)


def private_copy(sample: Any) -> Any:
    """One that may be changed in place. A sample may share memory with a cache or a dataset."""
    if isinstance(sample, dict):
        twin = copy.copy(sample)
        twin.update((key, private_copy(value)) for key, value in sample.items())
        return twin
    if isinstance(sample, list):
        return [private_copy(value) for value in sample]
    if isinstance(sample, tuple):
        return getattr(sample, "_make", tuple)(map(private_copy, sample))
    if is_torch_tensor(sample):
        return sample.clone()
    return sample.copy() if isinstance(sample, np.ndarray) or is_picture(sample) else sample
