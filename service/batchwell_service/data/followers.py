"""Recognises the fields that describe places in a sample's image."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.stacking import is_picture, is_torch_tensor

_COORDINATES = re.compile(
    r"(^|_)(b?box(es)?|bndbox|keypoints?|kpts|joints|landmarks?|points|polygons?|segmentations?)"
    r"(_|\d|$)"
)
_MAPS = re.compile(r"mask|seg|depth|heatmap|flow")
_TARGETS = ("label", "labels", "target", "targets")  # a few numbers a line are coordinates
_LEAST_SIDE = 8  # of a map at another scale; smaller arrays are rather matrices


def refuse_what_cannot_follow(
    fields: Mapping[str, Any], size: tuple[int, int], declared: Collection[str], owner: str
) -> None:
    for key, value in fields.items():
        if path := bound_to_picture(str(key), value, size, declared):
            raise InvalidInput(
                f"the field {path!r} of {owner} looks like a mask, a second picture or "
                "coordinates, and would not follow the image's resize, crop and flip; name it in "
                "the source's 'paired', or do those in your dataset and remove the recipe, or, "
                f"if it need not follow, add 'unrelated: [{path}]' to the source. A Source class "
                "names its kind in 'field_kinds', and a function that adds it can come later in "
                "the list"
            )


def bound_to_picture(
    path: str, value: Any, size: tuple[int, int], unrelated: Collection[str]
) -> str | None:
    """The dotted path of the first part of `value` that belongs to an image of this size."""
    if path in unrelated or value is None or isinstance(value, str | bytes | int | float):
        return None
    if getattr(value, "ndim", 1) == 0:
        return None
    name = path.rpartition(".")[2].lower()
    is_torchvisions = "tv_tensors" in type(value).__module__
    if is_picture(value) or is_torchvisions or _COORDINATES.search(name):
        return path
    if shape := _shape_of(value):
        planes = [shape[:2], shape[-2:]] if len(shape) > 1 else []
        is_named_map = bool(_MAPS.search(name)) and "attention" not in name
        is_table = name in _TARGETS and len(shape) == 2 and 2 <= shape[1] <= 6
        is_map = any(_covers(plane, size, is_named_map) for plane in planes)
        return path if is_table or is_map else None
    parts: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        parts = [(f"{path}.{key}", part) for key, part in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(path, part) for part in value[:4]]
    return next(filter(None, (bound_to_picture(*part, size, unrelated) for part in parts)), None)


def _shape_of(value: Any) -> tuple[int, ...] | None:
    """Of an array, or of nested lists of numbers."""
    if isinstance(value, np.ndarray) or is_torch_tensor(value):
        return tuple(value.shape)
    shape: tuple[int, ...] = ()
    while isinstance(value, list | tuple) and value:
        shape, value = (*shape, len(value)), value[0]
    return shape if len(shape) > 1 and isinstance(value, int | float) else None


def _covers(plane: tuple[int, ...], size: tuple[int, int], is_named_map: bool) -> bool:
    if plane == size or min(plane) < _LEAST_SIDE:
        return plane == size
    (short_height, short_width), (height, width) = sorted([plane, size])
    return is_named_map or abs(short_height * width / height - short_width) <= 1
