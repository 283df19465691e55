"""Sums up a sample, so that a copy of it on another machine has the same digests.

Pixels and floats may differ there by rounding, and paths by their folder, so both count coarsely.
"""

import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.shuffle import permutation
from batchwell_service.data.stacking import is_picture, is_torch_tensor

_FOLDERS = re.compile(r"(?<![\w.])(?:/[^/\s]*)*/")
_BLOCKS, _LEVELS, _PROJECTIONS = 4, 64, 8
_LEAST_SIDE = 16  # of what may be a picture
_OFF_ROUND_NUMBERS = 0.37  # or data that are normalised to 0 and 1 would lie on a step's edge
_MOST_FIELDS, _DEEPEST, _MOST_NUMBERS = 32, 8, 1 << 20


def field_digests(sample: Any, paths: Iterable[str]) -> dict[str, str]:
    """A digest for each field. `paths` are the options that differ between machines."""
    roots = sorted(paths, key=len, reverse=True)

    def summary(value: Any, depth: int) -> Any:
        if isinstance(value, str | os.PathLike):
            text = os.fsdecode(value)
            for root in roots:
                text = text.replace(root, "/.")
            return _FOLDERS.sub("", text)
        if isinstance(value, bytes):
            return fingerprint(value)
        if value is None or isinstance(value, int):
            return repr(value)
        if (array := _as_array(value)) is not None:
            is_text = array.dtype.kind in "USO"
            return summary(array.tolist(), depth + 1) if is_text else _array_summary(array)
        parts = _parts(value) if depth < _DEEPEST else []
        return {key: summary(part, depth + 1) for key, part in parts}

    def fields(value: Any, path: str, depth: int) -> dict[str, str]:
        parts = _parts(value) if depth < 2 and _as_array(value) is None else []
        if not 0 < len(parts) <= _MOST_FIELDS:
            return {path: fingerprint(summary(value, depth))[:16]}
        found: dict[str, str] = {}
        for key, part in parts:
            found |= fields(part, f"{path}.{key}" if path else key, depth + 1)
        return found

    return fields(sample, "", 0)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(_FOLDERS.sub("", str(key)), part) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [(str(place), part) for place, part in enumerate(value)]
    # An object for the user's own `collate`.
    return [pair for pair in getattr(value, "__dict__", {}).items() if not callable(pair[1])]


def _as_array(value: Any) -> Array | None:
    if is_torch_tensor(value):
        dense = value.detach().to_dense()
        value = (dense.float() if dense.dtype.is_floating_point else dense).numpy(force=True)
    is_array = isinstance(value, np.ndarray | np.generic | float) or is_picture(value)
    return np.asarray(value) if is_array else None


def _array_summary(array: Array) -> list[Any]:
    may_be_rounded = array.dtype.kind in "fc" or (array.dtype == np.uint8 and array.ndim > 1)
    if not (may_be_rounded and array.size):
        return [array.shape, fingerprint(array != 0 if array.dtype == np.bool_ else array)]
    flat = array.reshape(-1)[:: -(-array.size // _MOST_NUMBERS)].real.astype(np.float64)
    flat = np.nan_to_num(flat, posinf=0, neginf=0).clip(-1e100, 1e100)
    is_picture_like = array.ndim > 1 and sorted(array.shape)[-2] >= _LEAST_SIDE
    if not is_picture_like and not (flat % 1).any():  # such as counts or times
        return [array.shape, fingerprint(flat + 0.0)]
    scale = max(float(flat.std()), float(np.abs(flat).mean()) / (4 if is_picture_like else 256))
    if not scale:
        return [array.shape]
    power = math.floor(math.log2(scale) + _OFF_ROUND_NUMBERS)

    def levels(values: Iterable[float], count: int) -> list[int]:
        step = max(2.0**power / count, math.ulp(0))
        return [math.floor(value / step + _OFF_ROUND_NUMBERS) for value in values]

    means = levels(map(np.mean, np.array_split(flat, min(_BLOCKS, flat.size))), _LEVELS)
    if is_picture_like and len(set(means)) > 1:
        return [array.shape, power, means]
    # Normalised or one-hot data all have the same means. Sums with random signs tell them apart,
    # but another decoder's rounding would not cancel in them, so pictures do without.
    centred = (flat - flat.mean()) / math.sqrt(flat.size)
    bits = permutation(1 << max(_PROJECTIONS, flat.size.bit_length()), 0, 0)[: flat.size]
    sums = (centred @ (2.0 * (bits >> bit & 1) - 1) for bit in range(_PROJECTIONS))
    return [array.shape, power, means, levels(sums, 2)]
