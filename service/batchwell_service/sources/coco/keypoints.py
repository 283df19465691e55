"""Reads annotations' keypoints, in the forms in which tools write them."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.sources.coco.annotation_file import Annotation

# Predicted labels hold a confidence there, which is near 0 for a joint that was not seen.
MIN_VISIBILITY = 0.5
_MAX_VISIBILITY = 3
_CHUNK = 4096
_VISIBLE = 2.0
_FLAT = msgspec.json.Decoder(list[float | None] | None, strict=False)
_NESTED = msgspec.json.Decoder(list[list[float | None] | None], strict=False)


def has_keypoints(annotation: Annotation) -> bool:
    return bool(bytes(annotation.keypoints).strip(b"[] \t\r\nnul"))


def count_joints(annotations: Iterable[Annotation], path: Path) -> int:
    values: list[float | None] = []
    for annotation in filter(has_keypoints, annotations):
        if any(values := _values(annotation, "keypoints", path)):  # zeros could be either form
            break
    are_pairs = len(values) % 2 == 0 and any((v or 0) > _MAX_VISIBILITY for v in values[2::3])
    return len(values) // 2 if are_pairs else -(-len(values) // 3)


def read_keypoints(annotations: Sequence[Annotation], field: str, into: Array, path: Path) -> Array:
    """Fills `into`, (N, K, 3). Returns who has coordinates for a joint that is unlabelled."""
    joints, is_hiding = into.shape[1], np.zeros(len(annotations), bool)
    nothing: list[float | None] = [0.0] * (3 * joints)
    for start in range(0, len(annotations) if joints else 0, _CHUNK):
        chunk = annotations[start : start + _CHUNK]
        rows = [_values(annotation, field, path) or nothing for annotation in chunk]
        for number, row in enumerate(rows):
            if len(row) != 3 * joints:
                rows[number] = _from_pairs(row, joints, chunk[number], field, path)
        with np.errstate(over="ignore"):
            values = np.fromiter(itertools.chain(*rows), np.float64, 3 * joints * len(rows))
            points = values.astype(np.float32).reshape(-1, joints, 3)
        x, y, visibility = points.transpose(2, 0, 1)
        is_labelled = np.isfinite(x) & np.isfinite(y) & np.isfinite(visibility)
        is_labelled &= visibility >= MIN_VISIBILITY
        is_hiding[start : start + _CHUNK] = (~is_labelled & ((x > 0) | (y > 0))).any(axis=1)
        into[start : start + _CHUNK] = np.where(is_labelled[..., None], points, 0)
    return is_hiding


def _values(annotation: Annotation, field: str, path: Path) -> list[float | None]:
    text = getattr(annotation, field)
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
            f"{path}: the {field} of annotation {annotation.id} are not a flat list of "
            f"numbers ({problem}); write them as [x1, y1, v1, x2, ...]"
        )
    return [value for point in points for value in _with_visibility(point)]


def _with_visibility(point: list[float | None]) -> list[float | None]:
    if len(point) == 3:
        return point
    return [*point, _VISIBLE if any(value and value > 0 for value in point) else 0.0]


def _from_pairs(
    row: list[float | None], joints: int, annotation: Annotation, field: str, path: Path
) -> list[float | None]:
    """x and y alone, unless the values could as well be fewer joints with their visibility."""
    could_be_triples = len(row) % 3 == 0 and set(row[2::3]) <= {0, 1, 2}
    if len(row) == 2 * joints and not (could_be_triples and any(row)):
        return [
            value for at in range(0, len(row), 2) for value in _with_visibility(row[at : at + 2])
        ]
    what = "keypoint" if field == "keypoints" else field
    raise InvalidInput(
        f"{path}: annotation {annotation.id} has {len(row)} {what} values, but {joints} joints "
        f"need {3 * joints} (x, y and visibility each); mend it, or name the right 'joints'"
    )
