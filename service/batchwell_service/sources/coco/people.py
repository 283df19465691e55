"""Turns a COCO file's annotations into flat arrays, deriving what the file leaves out."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from batchwell._errors import InvalidInput
from batchwell._wire.batch import Array
from batchwell_service.options import suggest
from batchwell_service.sources.coco.annotation_file import Annotation, CocoFile, Id, plain_id
from batchwell_service.sources.pose import People

# The share of its box that a COCO person covers, on average.
_AREA_PER_BOX = 0.53
_CHUNK = 4096
_NUMBERS = msgspec.json.Decoder(list[float | None] | None, strict=False)


class Gathered(NamedTuple):
    people: People
    joints: list[str]
    segmentations: list[bytes]
    notices: list[str]


def gather_people(
    coco: CocoFile, items: Mapping[Id | None, int | None], category: str | None, path: Path
) -> Gathered:
    """`items` maps an image id to its item, or to None if the image is skipped."""
    category_ids, joints = _choose_categories(coco, category, path)
    chosen: list[tuple[int, Annotation]] = []
    counts: collections.Counter[str] = collections.Counter()
    for annotation in coco.annotations:
        image_id, category_id = plain_id(annotation.image_id), plain_id(annotation.category_id)
        if category_ids and category_id is not None and category_id not in category_ids:
            counts["belong to other categories and are left out"] += 1
        elif image_id not in items:
            counts["name an image that the file does not list, and are left out"] += 1
        elif (item := items[image_id]) is not None:
            chosen.append((item, annotation))
    chosen.sort(key=lambda pair: pair[0])
    annotations = [annotation for _, annotation in chosen]

    joints = joints or [str(number + 1) for number in range(_joint_count(annotations, path))]
    keypoints = _keypoints(annotations, len(joints), path)
    boxes = _boxes(annotations, keypoints)
    areas = np.array([annotation.area or np.nan for annotation in annotations], np.float64)
    labelled = np.count_nonzero(keypoints[..., 2], axis=1).astype(np.int32)
    counts["have no area, so it is estimated from their box"] = int(
        (np.isnan(areas) & (labelled > 0)).sum()
    )
    item_count = sum(item is not None for item in items.values())
    people = People(
        starts=np.searchsorted([item for item, _ in chosen], np.arange(item_count + 1)),
        keypoints=keypoints,
        labelled=labelled,
        boxes=boxes,
        areas=np.where(np.isnan(areas), _AREA_PER_BOX * boxes[:, 2] * boxes[:, 3], areas),
        is_crowd=np.array([bool(annotation.iscrowd) for annotation in annotations], bool),
        ids=numeric_ids([plain_id(annotation.id) for annotation in annotations]),
    )
    segmentations = [bytes(each.segmentation).translate(None, b" \t\r\n") for each in annotations]
    notices = [f"{count} annotations {what}" for what, count in counts.items() if count]
    return Gathered(people, joints, segmentations, notices)


def numeric_ids(ids: Sequence[Id | None]) -> Array:
    """The ids themselves if all are whole numbers; otherwise their places, from 0."""
    if all(isinstance(each, int) and abs(each) < 2**63 for each in ids):
        return np.array(ids, np.int64)
    return np.arange(len(ids), dtype=np.int64)


def _choose_categories(
    coco: CocoFile, wanted: str | None, path: Path
) -> tuple[set[Id | None], list[str]]:
    """The categories with keypoints, which must agree on their joints."""
    if wanted is None:
        used = {plain_id(annotation.category_id) for annotation in coco.annotations}
        chosen = [each for each in coco.categories if each.keypoints]
        chosen = [each for each in chosen if plain_id(each.id) in used] or chosen
    else:
        chosen = [each for each in coco.categories if str(each.name) == wanted]
        if not chosen:
            names = [str(each.name) for each in coco.categories]
            raise InvalidInput(f"{path} has no category {wanted!r}; {suggest(wanted, names)}")
    skeletons = {tuple(map(str, each.keypoints or ())) for each in chosen}
    if len(skeletons) > 1:
        listed = ", ".join(repr(each.name) for each in chosen[:10])
        raise InvalidInput(
            f"{path} has categories with different joints ({listed}); "
            "choose one with the option 'category'"
        )
    return {plain_id(each.id) for each in chosen}, list(next(iter(skeletons), ()))


def _values(annotation: Annotation, path: Path) -> list[float | None]:
    try:
        return _NUMBERS.decode(annotation.keypoints) or []
    except msgspec.DecodeError as error:
        raise InvalidInput(
            f"{path}: the keypoints of annotation {annotation.id} are not a flat list of "
            f"numbers ({error}); write them as [x1, y1, v1, x2, ...]"
        ) from None


def _joint_count(annotations: Sequence[Annotation], path: Path) -> int:
    lists = (_values(annotation, path) for annotation in annotations)
    return next((-(-len(values) // 3) for values in lists if values), 0)


def _keypoints(annotations: Sequence[Annotation], joints: int, path: Path) -> Array:
    keypoints, nothing = np.zeros((len(annotations), joints, 3), np.float32), [0.0] * (3 * joints)
    for start in range(0, len(annotations) if joints else 0, _CHUNK):
        chunk = annotations[start : start + _CHUNK]
        rows = [_values(annotation, path) or nothing for annotation in chunk]
        for annotation, row in zip(chunk, rows, strict=True):
            if len(row) != 3 * joints:
                raise InvalidInput(
                    f"{path}: annotation {annotation.id} has {len(row)} keypoint values, but "
                    f"{joints} joints need {3 * joints} (x, y and visibility each); mend it"
                )
        with np.errstate(over="ignore"):
            points = np.array(list(itertools.chain(*rows)), np.float32).reshape(-1, joints, 3)
        points[~(np.isfinite(points).all(axis=2) & (points[..., 2] > 0))] = 0
        keypoints[start : start + _CHUNK] = points
    return keypoints


def _boxes(annotations: Sequence[Annotation], keypoints: Array) -> Array:
    given = [each.bbox if each.bbox and len(each.bbox) == 4 else [0.0] * 4 for each in annotations]
    boxes = np.array(given, np.float32).reshape(-1, 4)
    for number in np.flatnonzero(~boxes[:, 2:].any(axis=1) & keypoints[..., 2].any(axis=1)):
        points = keypoints[number, keypoints[number, :, 2] > 0, :2]
        boxes[number] = *points.min(axis=0), *np.ptp(points, axis=0)
    return boxes
