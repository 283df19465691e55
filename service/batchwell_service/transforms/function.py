"""A function of the user's in `transforms`: (sample, rng) -> sample."""

import copy
import inspect
from typing import Any

import numpy as np

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.stacking import is_picture, is_torch_tensor
from batchwell_service.transforms.base import CodeOptions, Setting, Transform
from batchwell_service.usercode.importing import load


class FunctionOptions(CodeOptions):
    function: str


class Function(Transform):
    options_type = FunctionOptions

    @classmethod
    def code_names(cls, options: FunctionOptions) -> list[str]:
        return [options.function]

    def __init__(self, options: FunctionOptions, setting: Setting) -> None:
        super().__init__(options, setting)
        self._function = load(options.function)
        try:
            inspect.signature(self._function).bind(None, None, **options.args)
        except TypeError as error:
            raise InvalidInput(
                f"{options.function!r} must take (sample, rng) and its 'args': {error}"
            ) from None
        except ValueError:  # compiled functions may have no signature
            pass

    def draw(self, rng: np.random.Generator) -> np.random.Generator:
        return rng

    def apply(self, sample: Any, drawn: np.random.Generator) -> Any:
        return self._function(sample, drawn, **self.options.args)

    def users_objects(self) -> Any:
        return self._function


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
