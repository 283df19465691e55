"""The functions that `transforms:` lists."""

import copy
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.collation import is_picture, is_torch_tensor
from batchwell_service.pipeline.config import Transform
from batchwell_service.usercode.errors import call
from batchwell_service.usercode.importing import find_callable
from batchwell_service.usercode.seeding import draws_in


class BoundTransform(NamedTuple):
    entry: Transform
    function: Callable[..., Any]

    def apply(self, sample: Any, rng: np.random.Generator, place: str, augment: bool) -> Any:
        name, when = self.entry.function, self.entry.when
        what = f"the transform {name} on {place}"
        run = functools.partial(call, what, self.function, sample, rng, **self.entry.args)
        if not augment and when == "augment":
            return sample
        result, is_unclear = (run(), False) if augment or when else draws_in(run, rng)
        if is_unclear:
            raise InvalidInput(
                f"the transform {name} draws random numbers under augment: false; write "
                f"{{function: {name}, when: augment}} to leave it out there, or 'when: always' "
                "to run it"
            )
        if result is None:
            raise InvalidInput(f"{what} returned None; make it return the sample")
        return result


def bind_transform(entry: Transform, folder: Path, where: str) -> BoundTransform:
    function = find_callable(entry.function, folder, where)
    try:
        inspect.signature(function).bind(None, None, **entry.args)
    except TypeError as error:
        raise InvalidInput(
            f"{where}: {entry.function!r} must take (sample, rng) and its 'args': {error}"
        ) from None
    except ValueError:  # compiled functions may have no signature
        pass
    return BoundTransform(entry, function)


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
