"""Reads annotations' keypoints, in the forms in which tools write them."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.sources.coco.annotations import Annotations

# Predicted labels hold a confidence there, which is near 0 for a joint that was not seen.
MIN_VISIBILITY = 0.5
_MAX_VISIBILITY = 3
_CHUNK = 1024
_VISIBLE = 2.0
_FLAT = msgspec.json.Decoder(list[float | None] | None, strict=False)
_NESTED = msgspec.json.Decoder(list[list[float | None] | None], strict=False)


def count_joints(annotations: Annotations, among: Iterable[int], path: Path) -> int:
    values: list[float | None] = []
    for number in (each for each in among if annotations.has_keypoints[each]):
        # Zeros could be either form.
        if any(values := _values(annotations, number, "keypoints", path)):
            break
    are_pairs = len(values) % 2 == 0 and any((v or 0) > _MAX_VISIBILITY for v in values[2::3])
    return len(values) // 2 if are_pairs else -(-len(values) // 3)


def read_keypoints(
    annotations: Annotations, numbers: Array, field: str, into: Array, path: Path
) -> Array:
    """Fills `into`, (N, K, 3). Returns who has coordinates for a joint that is unlabelled."""
    joints, is_hiding = into.shape[1], np.zeros(len(numbers), bool)
    nothing: list[float | None] = [0.0] * (3 * joints)
    for start in range(0, len(numbers) if joints else 0, _CHUNK):
        chunk = numbers[start : start + _CHUNK].tolist()
        rows = [_values(annotations, number, field, path) or nothing for number in chunk]
        for at, row in enumerate(rows):
            if len(row) != 3 * joints:
                rows[at] = _from_pairs(row, joints, annotations.ids[chunk[at]], field, path)
        with np.errstate(over="ignore"):
            values = np.fromiter(itertools.chain(*rows), np.float64, 3 * joints * len(rows))
            points = values.astype(np.float32).reshape(-1, joints, 3)
        x, y, visibility = points.transpose(2, 0, 1)
        is_labelled = np.isfinite(x) & np.isfinite(y) & np.isfinite(visibility)
        is_labelled &= visibility >= MIN_VISIBILITY
        is_hiding[start : start + _CHUNK] = (~is_labelled & ((x > 0) | (y > 0))).any(axis=1)
        into[start : start + _CHUNK] = np.where(is_labelled[..., None], points, 0)
    return is_hiding


def _values(annotations: Annotations, number: int, field: str, path: Path) -> list[float | None]:
    text = annotations.points(number, field)
    try:
        return _FLAT.decode(text) or []
    except msgspec.DecodeError as error:
        problem = error
    try:
        points = [point or [0.0] * 3 for point in _NESTED.decode(text)]
    except msgspec.DecodeError:
        points = [[]]
    if any(len(point) not in (2, 3) for point in points):
        raise InvalidInput(
            f"{path}: the {field} of annotation {annotations.ids[number]} are not a flat list "
            f"of numbers ({problem}); write them as [x1, y1, v1, x2, ...]"
        )
    return [value for point in points for value in _with_visibility(point)]


def _with_visibility(point: list[float | None]) -> list[float | None]:
    if len(point) == 3:
        return point
    return [*point, _VISIBLE if any(value and value > 0 for value in point) else 0.0]


def _from_pairs(
    row: list[float | None], joints: int, its_id: object, field: str, path: Path
) -> list[float | None]:
    """x and y alone, unless the values could as well be fewer joints with their visibility."""
    could_be_triples = len(row) % 3 == 0 and set(row[2::3]) <= {0, 1, 2}
    if len(row) == 2 * joints and not (could_be_triples and any(row)):
        return [
            value for at in range(0, len(row), 2) for value in _with_visibility(row[at : at + 2])
        ]
    what = "keypoint" if field == "keypoints" else field
    raise InvalidInput(
        f"{path}: annotation {its_id} has {len(row)} {what} values, but {joints} joints "
        f"need {3 * joints} (x, y and visibility each); mend it, or name the right 'joints'"
    )
