"""A sample's boxes, and the fields with an entry for each box. They move and leave together."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.data import kinds
from batchwell_service.data.geometry import Geometry
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.poses.regions import Outline, moved_mask

PER_OBJECT = (kinds.ObjectBoxes, kinds.ObjectMasks, kinds.ObjectValues, kinds.Keypoints)
_UNCUT = 0.999  # of a box's area; the rest is rounding


def keeps_objects(field_kinds: Mapping[str, kinds.Kind]) -> bool:
    return isinstance(field_kinds.get("boxes"), kinds.ObjectBoxes)


def moved_objects(
    fields: Mapping[str, Any], field_kinds: Mapping[str, Any], geometry: Geometry, photo: Pair
) -> dict[str, Array]:
    """The objects of a picture of the size `photo` that the geometry leaves enough of."""
    own = {key: kind for key, kind in field_kinds.items() if isinstance(kind, PER_OBJECT)}
    given = np.reshape(fields["boxes"], (-1, 4)).clip(0, photo[::-1] * 2)
    for key in (key for key in own if len(fields[key]) != len(given)):
        raise InvalidInput(
            f"a sample has {len(given)} boxes and {len(fields[key])} {key}; give one for each box"
        )
    sides = given[:, 2:] - given[:, :2]
    whole = (sides @ np.abs(geometry.matrix[:, :2]).T).prod(axis=1)
    boxes = geometry.boxes(given)
    kept = np.flatnonzero((sides > 0).all(axis=1) & _is_enough(boxes, whole, field_kinds["boxes"]))
    moved = {"boxes": boxes[kept]}
    for key, kind in own.items():
        if isinstance(kind, kinds.ObjectMasks):
            moved[key] = np.empty((len(kept), *geometry.size), np.uint8)
            for mask, number in zip(moved[key], kept.tolist(), strict=True):
                mask[:] = _mask(fields[key][number], geometry, photo)
        elif isinstance(kind, kinds.Keypoints):
            points = np.asarray(fields[key], np.float32)[kept]
            moved[key] = _keypoints(points, kind.mirror, geometry, photo)
        elif key != "boxes":
            moved[key] = np.asarray(fields[key])[kept]
    if "masks" in moved:
        _tighten(moved["boxes"], moved["masks"], whole[kept], geometry.matrix)
        if not (is_kept := _is_enough(moved["boxes"], 0, field_kinds["boxes"])).all():
            return {key: value[is_kept] for key, value in moved.items()}
    return moved


def _is_enough(boxes: Array, whole: Array | int, kind: kinds.ObjectBoxes) -> Array:
    sides = boxes[:, 2:] - boxes[:, :2]
    is_thick = (sides.min(axis=1) > 0) & (sides.min(axis=1) >= _UNCUT * kind.least_side)
    is_enough: Array = is_thick & (sides.prod(axis=1) >= _UNCUT * kind.least_share * whole)
    return is_enough


def _mask(given: Any, geometry: Geometry, photo: Pair) -> Array:
    if isinstance(given, Outline):
        return given.drawn(photo, geometry.matrix, geometry.size)
    if np.shape(given) != photo:
        raise BadSample(f"a mask has the shape {np.shape(given)}, and its picture {photo}")
    return moved_mask((np.asarray(given) != 0).view(np.uint8), geometry.matrix, geometry.size)


def _keypoints(points: Array, mirror: Any, geometry: Geometry, photo: Pair) -> Array:
    """Files put a joint on the far edge at the width itself, which is just past the last pixel."""
    places, last = points[..., :2], np.subtract(photo[::-1], 1)
    np.copyto(places, last, where=(places > last) & (places <= last + 1))
    moved = geometry.keypoints(points, mirror)
    pixels = np.floor(moved[..., :2] + 0.5)
    is_inside: Any = ((pixels >= 0) & (pixels < geometry.size[::-1])).all(axis=-1)
    return np.where(is_inside[..., None], moved, 0)


def _tighten(boxes: Array, masks: Array, whole: Array, matrix: Array) -> None:
    """A box that was cut or slanted holds more than its object, whose mask knows better."""
    is_slanted = np.count_nonzero(np.abs(matrix[:, :2]) > 1e-9) > 2
    is_cut = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) < _UNCUT * whole
    for number in np.flatnonzero(is_cut | is_slanted):
        left, top, width, height = cv2.boundingRect(masks[number])
        boxes[number] = left, top, left + width, top + height
