"""Turns YOLO label files into flat arrays."""

import array
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.findings import finding, findings
from batchwell_service.base.text import read_text
from batchwell_service.data.poses.people import People
from batchwell_service.data.scanning import with_progress
from batchwell_service.sources.coco.keypoints import MIN_VISIBILITY
from batchwell_service.sources.yolo.data_file import DataFile

_BOX_VALUES = 5  # with the class
_VISIBLE = 2
# Labels are shares of the photo. Some reach a little past it; far beyond, they are pixels.
_MAX_SHARE = 2
# A photo of unknown size is a bad sample. Its people still need sizes, to be selected and named.
_STAND_IN_SIDE = 1000
_ROUNDING = 0.1  # pixels


class Labels(NamedTuple):
    people: People  # with their boxes as they are written
    polygons: list[bytes]  # as COCO's segmentations, in pixels
    photo_sizes: Array
    notices: list[str]
    describe: Callable[[int], str]


def read_labels(
    files: Sequence[str | None], photo_sizes: Array, data: DataFile, only_class: int | None
) -> Labels:
    """`files` has each photo's label file, if there is one."""
    width = _BOX_VALUES + data.joint_count * data.values_per_joint
    values, places, repeated = array.array("f"), array.array("q"), []
    sizes, polygons = np.where(photo_sizes > 0, photo_sizes, _STAND_IN_SIDE), list[bytes]()
    for item, file in enumerate(with_progress(files, len(files), "reading labels")):
        seen = set()
        lines = read_text(Path(file), data.encoding).splitlines() if file else ()
        for line, text in enumerate(lines, 1):
            if not (words := tuple(text.partition("#")[0].split())):
                continue
            if words in seen:
                repeated.append(f"{Path(file or '').name}, line {line}")
                continue
            seen.add(words)
            row, corners = _parse(words, width, data, f"{file}, line {line}")
            values.extend(row)
            polygons.append(_in_pixels(corners, sizes[item]) if corners else b"[]")
            places.extend((item, line))
    rows, where = np.array(values).reshape(-1, width), np.array(places, np.int64).reshape(-1, 2)

    def describe(number: int) -> str:
        return f"{Path(files[where[number, 0]] or '').name}, line {where[number, 1]}"

    notices = finding(repeated, "lines repeat an earlier one and are left out", str)
    ids = np.arange(1, len(rows) + 1)
    if only_class is not None:
        is_foreign = rows[:, 0] != only_class
        other = "annotations belong to other categories and are left out"
        notices += findings({other: is_foreign}, describe)
        rows, where, ids = rows[~is_foreign], where[~is_foreign], ids[~is_foreign]
        polygons = [polygons[number - 1] for number in ids.tolist()]

    scale = sizes[where[:, 0], ::-1].astype(np.float32)
    keypoints = _keypoints(rows[:, _BOX_VALUES:], data)
    if len(in_pixels := np.flatnonzero((keypoints[..., :2] > _MAX_SHARE).any(axis=(1, 2)))):
        item, line = where[in_pixels[0]].tolist()
        raise InvalidInput(
            f"{files[item]}, line {line}: the keypoints are not in shares of the photo; "
            "divide x by its width and y by its height"
        )
    keypoints[..., :2] *= scale[:, None]
    boxes = np.hstack([(rows[:, 1:3] - rows[:, 3:5] / 2) * scale, rows[:, 3:5] * scale])
    people = People(
        starts=np.searchsorted(where[:, 0], np.arange(len(files) + 1)),
        keypoints=keypoints,
        labelled=np.count_nonzero(keypoints[..., 2], axis=1).astype(np.int32),
        boxes=boxes,
        areas=np.full(len(rows), np.nan),
        is_crowd=np.zeros(len(rows), bool),
        ids=ids,
        category_ids=rows[:, 0].astype(np.int64),
        owners=np.arange(len(rows)),
    )
    return Labels(people, polygons, sizes, notices, describe)


def first_oriented(polygons: Sequence[bytes]) -> int | None:
    """The first that is no upright box, if all have four corners, as oriented boxes do."""
    if not all(each.count(b",") == 7 for each in polygons):
        return None
    for number, polygon in enumerate(polygons):
        corners = np.reshape(msgspec.json.decode(polygon), (4, 2))
        if np.abs(corners - np.roll(corners, 1, axis=0)).min(axis=1).max() > _ROUNDING:
            return number
    return None


def _in_pixels(corners: list[float], size: Array) -> bytes:
    return msgspec.json.encode(
        [(np.reshape(corners, (-1, 2)) * size[::-1]).round(2).ravel().tolist()]
    )


def _box_of_polygon(corners: list[float], data: DataFile, where: str) -> list[float]:
    advice = f"if it has keypoints, add kpt_shape to {data.file.name}"
    if len(corners) < 6 or len(corners) % 2:
        raise InvalidInput(
            f"{where} has {len(corners) + 1} values, but a class needs a box of 4, or x and y of "
            f"3 corners or more; mend the line, or, {advice}"
        )
    if not all(abs(value) < _MAX_SHARE for value in corners):
        raise InvalidInput(
            f"{where}: the polygon is not in shares of the photo; divide x by its width and y by "
            f"its height, or, {advice}"
        )
    (left, right), (top, bottom) = ((min(corners[at::2]), max(corners[at::2])) for at in (0, 1))
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def _parse(
    words: Sequence[str], width: int, data: DataFile, where: str
) -> tuple[list[float], list[float]]:
    """The class, the box and the keypoints, and a polygon's corners if the line is one."""
    try:
        row = list(map(float, words))
    except ValueError as error:
        raise InvalidInput(
            f"{where}: {str(error)[:80]}; write numbers with a decimal point, and spaces between"
        ) from None
    corners: list[float] = []
    if not data.joint_count and len(row) != _BOX_VALUES:
        corners = row[1:]
        row[1:] = _box_of_polygon(corners, data, where)
    if len(row) not in (width, _BOX_VALUES):
        raise InvalidInput(
            f"{where} has {len(row)} values, but kpt_shape [{data.joint_count}, "
            f"{data.values_per_joint}] needs {width}; "
            f"mend the line, or kpt_shape in {data.file.name}"
        )
    is_class = row[0] in data.classes if data.classes else row[0].is_integer() and 0 <= row[0] < 1e7
    if not is_class:
        raise InvalidInput(
            f"{where} has the class {words[0]}, which is not among the names in {data.file.name}; "
            "mend one of them"
        )
    if not all(abs(value) <= _MAX_SHARE for value in row[1:_BOX_VALUES]):
        raise InvalidInput(
            f"{where}: the box {' '.join(words[1:_BOX_VALUES])} is not in shares of the photo; "
            "divide x by its width and y by its height"
        )
    return row + [math.nan] * (width - len(row)), corners


def _keypoints(values: Array, data: DataFile) -> Array:
    points = values.reshape(len(values), data.joint_count, data.values_per_joint)
    keypoints = np.full((*points.shape[:2], 3), _VISIBLE, np.float32)
    keypoints[..., : data.values_per_joint] = points
    is_labelled = np.isfinite(keypoints).all(axis=2) & (keypoints[..., 2] >= MIN_VISIBILITY)
    if data.values_per_joint == 2:  # then a missing joint is written as negative, or as 0 0
        is_labelled &= (points >= 0).all(axis=2) & points.any(axis=2)
    keypoints[~is_labelled] = 0
    return keypoints
