"""Turns a COCO file's annotations into flat arrays, deriving what the file leaves out."""

from array import array as typed_array
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.findings import finding, findings
from batchwell_service.data.poses.joint_names import WHOLEBODY_PARTS
from batchwell_service.data.poses.people import People
from batchwell_service.sources.coco.annotation_file import CocoFile, plain_id
from batchwell_service.sources.coco.annotations import Annotations, Id
from batchwell_service.sources.coco.categories import choose_categories, read_skeleton
from batchwell_service.sources.coco.keypoints import read_keypoints
from batchwell_service.sources.coco.objections import find_objections
from batchwell_service.sources.objects import is_bare
from batchwell_service.sources.pose import Annotated
from batchwell_service.sources.pose_boxes import mend_people


class Photos(NamedTuple):
    items: Mapping[Id | None, int | None]  # an image id's item, or None if the image is skipped
    names: Sequence[str]
    sizes: Array


def gather_people(coco: CocoFile, photos: Photos, options: Any) -> Annotated:
    annotations, path, wholebody = coco.annotations, options.annotations, options.wholebody
    chosen = choose_categories(coco, options.category, path)
    category_ids = {plain_id(category.id) for category in chosen}
    skeleton = read_skeleton(coco, chosen, options, wholebody, path)
    joints = len(skeleton.joints)
    numbers, items, notices = choose_annotations(annotations, photos, category_ids)
    describe = describer(annotations, numbers, items, photos)
    keypoints = np.zeros((len(numbers), joints, 3), np.float32)
    body_joints, is_hiding = read_joints(annotations, numbers, keypoints, wholebody, path)
    labelled = np.count_nonzero(keypoints[..., 2], axis=1).astype(np.int32)
    areas, claimed = annotations.areas[numbers], annotations.claimed_keypoints[numbers]

    is_miscounted = ~np.isnan(claimed) & (claimed != labelled)
    if wholebody:
        is_miscounted &= claimed != np.count_nonzero(keypoints[:, :body_joints, 2], axis=1)
    lacks_outline = is_bare(annotations.segmentations.lengths()[numbers])
    lacks_area = np.isnan(areas) & (labelled > 0)
    derived = {
        "annotations have no area, so it is estimated from their box": lacks_area,
        "annotations have a wrong num_keypoints, which is counted anew": is_miscounted,
        "annotations have coordinates at visibility 0 to 0.5, which stay unlabelled": is_hiding,
        "annotations have no segmentation, so masks use their box": lacks_outline,
    }
    notices += findings(derived, describe) if joints else []
    ids = plain_ids(annotations, numbers)
    if not are_numbers(ids):
        odd = [number for number, each in enumerate(ids) if not are_numbers([each])]
        what = "annotations have no whole number as id, so every annotation_id is a place, from 0"
        notices += finding(odd, what, describe)
    # Only now are they put in the photos' order: the file's own is much quicker to walk through.
    order = np.argsort(items, kind="stable")
    for joint in range(joints):  # with no second copy of them all
        keypoints[:, joint] = keypoints[order, joint]
    categories = [annotations.category_ids[number] for number in numbers.data]
    numbers = numbers[order]
    people = People(
        starts=np.searchsorted(items[order], np.arange(len(photos.names) + 1)),
        keypoints=keypoints,
        labelled=labelled[order],
        boxes=annotations.boxes[numbers],
        areas=areas[order],
        is_crowd=annotations.is_crowd[numbers],
        ids=numeric_ids(ids)[order],
        category_ids=category_numbers(categories, category_ids)[order],
        owners=np.arange(len(order)),
    )
    has_outline = annotations.has_outline[numbers]
    notices += mend_people(people, photos.sizes, has_outline, lambda at: describe(order[at]))
    facts = {
        "skeleton": skeleton,
        "objections": find_objections(coco, category_ids, options.category, path),
        "categories": {str(plain_id(each.id)): str(each.name) for each in coco.categories},
        "category_keys": [] if are_numbers(list(category_ids)) else sorted(category_ids, key=str),
    }
    return Annotated(people, annotations.segmentations.each(numbers), facts, notices, keypoints)


def describer(
    annotations: Annotations, numbers: Array, items: Array, photos: Photos
) -> Callable[[int], str]:
    """Names one of these annotations by its place among them."""
    return lambda at: f"annotation {annotations.ids[numbers[at]]} of {photos.names[items[at]]!r}"


def read_joints(
    annotations: Annotations, numbers: Array, into: Array, wholebody: bool, path: Path
) -> tuple[int, Array]:
    """Returns how many joints are the body's, and who has coordinates for an unlabelled one."""
    body = into.shape[1] - wholebody * sum(map(len, WHOLEBODY_PARTS.values()))
    is_hiding = read_keypoints(annotations, numbers, "keypoints", into[:, :body], path)
    if wholebody:
        _read_wholebody(annotations, numbers, into[:, body:], path)
    return body, is_hiding


def plain_ids(annotations: Annotations, numbers: Array) -> Sequence[Id | None]:
    ids = map(annotations.ids.__getitem__, numbers.data)
    is_packed = isinstance(annotations.ids, typed_array)
    return typed_array("q", ids) if is_packed else list(map(plain_id, ids))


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
    annotations: Annotations, photos: Photos, category_ids: set[Id | None]
) -> tuple[Array, Array, list[str]]:
    """The numbers of those of the chosen categories and known photos, and their items."""
    chosen, items, foreign, orphans = (typed_array("q") for _ in range(4))
    ids = map(plain_id, annotations.image_ids), map(plain_id, annotations.category_ids)
    for number, (image_id, category_id) in enumerate(zip(*ids, strict=True)):
        if category_ids and category_id is not None and category_id not in category_ids:
            foreign.append(number)
        elif image_id not in photos.items:
            orphans.append(number)
        elif (item := photos.items[image_id]) is not None:
            chosen.append(number)
            items.append(item)

    def describe(number: int) -> str:
        return f"annotation {annotations.ids[number]} of image {annotations.image_ids[number]}"

    unlisted = "annotations name an image that the file does not list, and are left out"
    notices = finding(foreign, "annotations belong to other categories and are left out", describe)
    notices += finding(orphans, unlisted, describe)
    return np.asarray(chosen), np.asarray(items), notices


def _read_wholebody(annotations: Annotations, numbers: Array, into: Array, path: Path) -> None:
    first = 0
    for field, names in WHOLEBODY_PARTS.items():
        read_keypoints(annotations, numbers, field, into[:, first : first + len(names)], path)
        first += len(names)
    if len(numbers) and not into.any():
        raise InvalidInput(
            f"{path} has no points in {', '.join(WHOLEBODY_PARTS)}; remove the option 'wholebody'"
        )
