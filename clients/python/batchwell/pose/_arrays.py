"""Reads arguments that may be arrays or torch tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput


def as_array(value: Any) -> Array:
    if hasattr(value, "detach"):  # a tensor, perhaps on a GPU or of a type that numpy lacks
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
        value = value.numpy()
    return np.asarray(value)


def read_output(outputs: Mapping[str, Any], key: str, *shapes: Sequence[int]) -> Array:
    """As float64. A sample may have any of `shapes`, and an error names the first."""
    array = as_array(outputs[key]).astype(np.float64) if key in outputs else None
    if array is None or array.shape[1:] not in map(tuple, shapes):
        found = "is missing" if array is None else f"has the shape {array.shape}"
        raise InvalidInput(f"{key!r} {found}; give (B, {', '.join(map(str, shapes[0]))})")
    return array
