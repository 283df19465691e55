"""Turns a COCO file's annotations into flat arrays, deriving what the file leaves out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.findings import finding, findings
from batchwell_service.data.poses.joint_names import WHOLEBODY_PARTS
from batchwell_service.data.poses.people import People
from batchwell_service.sources.coco.annotation_file import Annotation, Id, plain_id
from batchwell_service.sources.coco.keypoints import read_keypoints
from batchwell_service.sources.pose_boxes import mend_people


class Photos(NamedTuple):
    items: Mapping[Id | None, int | None]  # an image id's item, or None if the image is skipped
    names: Sequence[str]
    sizes: Array


class Gathered(NamedTuple):
    people: People
    segmentations: list[bytes]
    notices: list[str]


class Annotated(NamedTuple):
    gathered: Gathered
    category_ids: set[Id | None]  # those in use
    facts: dict[str, Any]
    targets: Array  # what names these annotations in a checkpoint


def gather_people(
    everything: Sequence[Annotation],
    photos: Photos,
    category_ids: set[Id | None],
    joints: int,
    wholebody: bool,
    path: Path,
) -> Gathered:
    annotations, items, notices = choose_annotations(everything, photos, category_ids)

    def describe(number: int) -> str:
        return f"annotation {annotations[number].id} of {photos.names[items[number]]!r}"

    keypoints = np.zeros((len(annotations), joints, 3), np.float32)
    body, is_hiding = read_joints(annotations, keypoints, wholebody, path)
    labelled = np.count_nonzero(keypoints[..., 2], axis=1).astype(np.int32)
    boxes = given_boxes(annotations)
    areas = np.array([annotation.area or np.nan for annotation in annotations], np.float64)
    segmentations = list(map(segmentation_of, annotations))

    claimed = np.array([each.num_keypoints for each in annotations], np.float64)
    is_miscounted = ~np.isnan(claimed) & (claimed != labelled)
    is_miscounted &= claimed != np.count_nonzero(body[..., 2], axis=1) if wholebody else True
    lacks_outline = np.fromiter(map(len, segmentations), np.int64) <= len("null")
    lacks_area = np.isnan(areas) & (labelled > 0)
    derived = {
        "annotations have no area, so it is estimated from their box": lacks_area,
        "annotations have a wrong num_keypoints, which is counted anew": is_miscounted,
        "annotations have coordinates at visibility 0 to 0.5, which stay unlabelled": is_hiding,
        "annotations have no segmentation, so masks use their box": lacks_outline,
    }
    notices += findings(derived, describe) if joints else []
    ids = [plain_id(annotation.id) for annotation in annotations]
    if not are_numbers(ids):
        odd = [number for number, each in enumerate(ids) if not are_numbers([each])]
        what = "annotations have no whole number as id, so every annotation_id is a place, from 0"
        notices += finding(odd, what, describe)
    # Only now are they put in the photos' order: the file's own is much quicker to walk through.
    order = np.argsort(items, kind="stable")
    columns = {
        "keypoints": keypoints,
        "labelled": labelled,
        "boxes": boxes,
        "areas": areas,
        "is_crowd": np.array([bool(annotation.iscrowd) for annotation in annotations], bool),
        "ids": numeric_ids(ids),
        "category_ids": category_numbers([each.category_id for each in annotations], category_ids),
    }
    starts = np.searchsorted(items[order], np.arange(len(photos.names) + 1))
    ordered = {name: column[order] for name, column in columns.items()}
    people = People(starts, **ordered, owners=np.arange(len(order)))
    segmentations = [segmentations[number] for number in order.tolist()]
    has_outline = np.fromiter(map(_is_outline, segmentations), bool)
    notices += mend_people(people, photos.sizes, has_outline, lambda at: describe(order[at]))
    return Gathered(people, segmentations, notices)


def read_joints(
    annotations: Sequence[Annotation], into: Array, wholebody: bool, path: Path
) -> tuple[Array, Array]:
    """Returns the body's part of `into`, and who has coordinates for an unlabelled joint."""
    body = into[:, : into.shape[1] - wholebody * sum(map(len, WHOLEBODY_PARTS.values()))]
    is_hiding = read_keypoints(annotations, "keypoints", body, path)
    if wholebody:
        _read_wholebody(annotations, into[:, body.shape[1] :], path)
    return body, is_hiding


def given_boxes(annotations: Sequence[Annotation]) -> Array:
    """x, y, width and height, which are all 0 where there is no usable box."""
    given = [each.bbox if each.bbox and len(each.bbox) == 4 else [0.0] * 4 for each in annotations]
    boxes = np.array(given, np.float32).reshape(-1, 4)
    boxes[~np.isfinite(boxes).all(axis=1)] = 0
    return boxes


def segmentation_of(annotation: Annotation) -> bytes:
    return bytes(annotation.segmentation).translate(None, b" \t\r\n")


def _is_outline(segmentation: bytes) -> bool:
    """Whether it says more than a box, which some tools write as four or five corners."""
    return b"counts" in segmentation[:50] or len(segmentation.split(b",", 10)) > 10


def are_numbers(ids: Sequence[Id | None]) -> bool:
    return all(isinstance(each, int) and abs(each) < 2**63 for each in ids)


def numeric_ids(ids: Sequence[Id | None]) -> Array:
    """The ids themselves if all are whole numbers; otherwise their places, from 0."""
    return np.array(ids, np.int64) if are_numbers(ids) else np.arange(len(ids), dtype=np.int64)


def category_numbers(ids: Sequence[Id | None], chosen: set[Id | None]) -> Array:
    default = next(iter(chosen)) if len(chosen) == 1 else 1
    distinct = dict.fromkeys(ids)
    numbers = numeric_ids([plain_id(default if each is None else each) for each in distinct])
    return np.fromiter(map(dict(zip(distinct, numbers.tolist(), strict=True)).get, ids), np.int64)


def choose_annotations(
    annotations: Sequence[Annotation], photos: Photos, category_ids: set[Id | None]
) -> tuple[list[Annotation], Array, list[str]]:
    """Those of the chosen categories and known photos, and their items."""
    chosen, items, foreign, orphans = [], [], [], []
    for number, annotation in enumerate(annotations):
        image_id, category_id = plain_id(annotation.image_id), plain_id(annotation.category_id)
        if category_ids and category_id is not None and category_id not in category_ids:
            foreign.append(number)
        elif image_id not in photos.items:
            orphans.append(number)
        elif (item := photos.items[image_id]) is not None:
            chosen.append(annotation)
            items.append(item)

    def describe(number: int) -> str:
        return f"annotation {annotations[number].id} of image {annotations[number].image_id}"

    unlisted = "annotations name an image that the file does not list, and are left out"
    notices = finding(foreign, "annotations belong to other categories and are left out", describe)
    return chosen, np.array(items, np.int64), notices + finding(orphans, unlisted, describe)


def _read_wholebody(annotations: Sequence[Annotation], into: Array, path: Path) -> None:
    first = 0
    for field, names in WHOLEBODY_PARTS.items():
        read_keypoints(annotations, field, into[:, first : first + len(names)], path)
        first += len(names)
    if annotations and not into.any():
        raise InvalidInput(
            f"{path} has no points in {', '.join(WHOLEBODY_PARTS)}; remove the option 'wholebody'"
        )
