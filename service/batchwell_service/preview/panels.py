"""Turns an unnormalised batch into titled pictures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.recipes import RECIPES, Recipe, has_known_keys
from batchwell_service.usercode.importing import find_type

_LEAST_SIDE = 8
_CHANNELS = (1, 3)


def pictures(batch: Any, meta: dict[str, Any]) -> list[dict[str, Array]]:
    """For each sample, its BGR panels by title. Empty if nothing can be drawn."""
    if has_known_keys(meta["recipe"]):  # never a class that a gateway names
        recipe, _ = find_type(meta["recipe"], RECIPES, Recipe, Path(), "preview")
        samples = [recipe.picture(batch, number, meta) for number in range(len(batch["index"]))]
        return samples if samples[0] else []
    stacks = {name: stack for name, leaf in leaves(batch) if (stack := _images(leaf)) is not None}
    count = min(map(len, stacks.values()), default=0)
    return [{name: _bgr(each[number]) for name, each in stacks.items()} for number in range(count)]


def leaves(tree: Any, name: str = "batch") -> Iterator[tuple[str, Any]]:
    """Each array, number and list of strings, under the expression that reaches it."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from leaves(value, f"{name}[{key!r}]")
    elif isinstance(tree, list | tuple) and not all(isinstance(each, str) for each in tree):
        for number, value in enumerate(tree):
            yield from leaves(value, f"{name}[{number}]")
    else:
        yield name, tree


def _images(leaf: Any) -> Array | None:
    """As (B, H, W, C), if it has the shape of grey or colour images."""
    if not isinstance(leaf, np.ndarray) or leaf.ndim != 4 or leaf.dtype.kind == "c":
        return None
    stack = leaf.transpose(0, 2, 3, 1) if leaf.shape[1] in _CHANNELS else leaf
    return stack if stack.shape[3] in _CHANNELS and min(stack.shape[1:3]) >= _LEAST_SIDE else None


def _bgr(image: Array) -> Array:
    if image.dtype != np.uint8:  # how it was normalised is unknown, so it is stretched
        values = np.nan_to_num(image.astype(np.float64), posinf=0, neginf=0)
        image = ((values - values.min()) * 255 / (np.ptp(values) or 1)).round().astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(image[..., ::-1], (*image.shape[:2], 3)))
