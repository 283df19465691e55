"""Reads a COCO file's annotations as objects of all its categories."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.base.findings import finding
from batchwell_service.base.options import suggest
from batchwell_service.base.spelling import composed
from batchwell_service.data.poses.people import People
from batchwell_service.data.poses.regions import Outline
from batchwell_service.data.poses.skeleton import NO_SKELETON, Skeleton
from batchwell_service.sources.coco.annotation_file import Category, CocoFile, plain_id, read_json
from batchwell_service.sources.coco.annotations import Annotations, Id
from batchwell_service.sources.coco.categories import choose_categories, read_skeleton
from batchwell_service.sources.coco.people import (
    Photos,
    are_numbers,
    choose_annotations,
    describer,
    plain_ids,
    read_joints,
)
from batchwell_service.sources.objects import is_bare, object_facts, object_targets
from batchwell_service.sources.pose import Annotated
from batchwell_service.sources.pose_boxes import mend_objects

_SPLITS = ("train", "validation", "valid", "val", "test")
_SPLIT = re.compile("|".join(_SPLITS), re.IGNORECASE)


class _Categories(msgspec.Struct):
    categories: list[Category] = []


def gather_instances(coco: CocoFile, photos: Photos, options: Any) -> Annotated:
    for option in (each for each in ("masks", "detections") if getattr(options, each)):
        raise InvalidInput(f"the source's {option!r} serves only pose recipes; remove it")
    path, names = options.annotations, _names_by_id(coco.categories)
    labels = _labels_by_id(coco, names, path)
    wanted = _wanted_ids(names, options.category, path)
    found, items, notices = choose_annotations(coco.annotations, photos, wanted)
    if coco.annotations and not len(found):
        raise InvalidInput(
            f"no annotation in {path} belongs to one of its photos"
            + (f" and to the category {options.category!r}" if wanted else "")
            + "; correct their image_id, or the source's options"
        )
    order = np.argsort(items, kind="stable")
    annotations, numbers, items = coco.annotations, found[order], items[order]
    del found  # in a file of boxes alone, each such array takes much of its size
    has_own_ids = are_numbers(ids := plain_ids(annotations, numbers))
    numbered = np.asarray(ids, np.int64) if has_own_ids else order
    del order, ids
    describe = describer(annotations, numbers, items, photos)
    lacks_outline = is_bare(annotations.segmentations.lengths()[numbers])
    is_turned = annotations.is_rotated[numbers] & lacks_outline
    _refuse_oriented(is_turned, annotations.has_angle[numbers], describe, path)
    if not has_own_ids:
        notices.append("not every annotation's id is a whole number, so each is a place, from 0")
    objections = _compare_with_other_splits(list(names.values()), path, options.encoding)
    try:
        skeleton, keypoints = _read_keypoints(coco, numbers, options)
    except InvalidInput as error:  # only a recipe that asks for them minds
        skeleton, keypoints = NO_SKELETON, np.zeros((len(numbers), 0, 3), np.float32)
        objections["keypoints"] = str(error)
    boxes, areas, categories = annotations.boxes, annotations.areas, annotations.category_ids
    annotations.keep_only_texts()
    category_ids = np.fromiter((labels[categories[at]] for at in numbers.data), np.int64)
    del categories
    boxes, areas = boxes[numbers], areas[numbers]
    people = People(
        starts=np.searchsorted(items, np.arange(len(photos.names) + 1)),
        keypoints=keypoints,
        labelled=np.count_nonzero(keypoints[..., 2], axis=1).astype(np.int32),
        boxes=boxes,
        areas=areas,
        is_crowd=annotations.is_crowd[numbers],
        ids=numbered,
        category_ids=category_ids,
        owners=np.arange(len(numbers)),
    )
    derived = _derive_boxes(boxes, annotations, numbers, items, photos)
    notices += finding(derived, "annotations have no box, so their segmentation gives it", describe)
    notices += mend_objects(people, photos.sizes, describe)
    _refuse_useless_boxes(boxes, path)
    facts = object_facts([*names.values()], [*names], skeleton, objections, lacks_outline, describe)
    segmentations = annotations.segmentations.each(numbers)
    return Annotated(people, segmentations, facts, notices, object_targets(people))


def _names_by_id(categories: Sequence[Category]) -> dict[Id | None, str]:
    """In the labels' order. Unused categories count too, so that splits agree."""
    names = {plain_id(each.id): str(each.name or each.id) for each in categories}
    return {key: names[key] for key in sorted(names, key=lambda it: (isinstance(it, str), it))}


def _labels_by_id(coco: CocoFile, names: dict[Id | None, str], path: Path) -> dict[Id | None, int]:
    """By each id as the annotations spell it."""
    if not names:
        raise InvalidInput(f"{path} lists no categories; point 'annotations' at a file of objects")
    places = {key: place for place, key in enumerate(names)}
    places |= {None: 0} if len(names) == 1 else {}
    used = dict.fromkeys(coco.annotations.category_ids)
    for key in (key for key in used if plain_id(key) not in places):
        raise InvalidInput(
            f"annotations in {path} have the category_id {key!r}, which is not among its "
            f"categories ({', '.join(map(repr, list(names)[:10]))}); correct the ids"
        )
    return {key: places[plain_id(key)] for key in used}


def _wanted_ids(names: dict[Id | None, str], category: str | None, path: Path) -> set[Id | None]:
    """None stands for all."""
    ids = {key for key, name in names.items() if category and composed(name) == composed(category)}
    if category and not ids:
        hint = suggest(category, names.values())
        raise InvalidInput(f"{path} has no category {category!r}; {hint}")
    return ids


def _read_keypoints(coco: CocoFile, numbers: Array, options: Any) -> tuple[Skeleton, Array]:
    path = options.annotations
    if not coco.annotations.has_keypoints[numbers].any() and not any(
        it.keypoints for it in coco.categories
    ):
        raise InvalidInput(f"{path} has no keypoints; export the set for pose")
    posed = choose_categories(coco, options.category, path)
    skeleton = read_skeleton(coco, posed, options, options.wholebody, path)
    keypoints = np.zeros((len(numbers), len(skeleton.joints), 3), np.float32)
    read_joints(coco.annotations, numbers, keypoints, options.wholebody, path)
    return skeleton, keypoints


def _derive_boxes(
    boxes: Array, annotations: Annotations, numbers: Array, items: Array, photos: Photos
) -> list[int]:
    derived = []
    for number in np.flatnonzero(~boxes[:, 2:].any(axis=1)).tolist():
        outline = Outline(annotations.segmentations[numbers[number]].decode(), boxes[number])
        with contextlib.suppress(BadSample):  # it stays without a box, and is reported as that
            boxes[number] = outline.extent(tuple(photos.sizes[items[number]].tolist()))
        derived += [number] * bool(boxes[number, 2:].any())
    return derived


def _refuse_oriented(
    is_turned: Array, has_angle: Array, describe: Callable[[int], str], path: Path
) -> None:
    """Detectron2 adds the angle to `bbox`. CVAT writes the box unturned, with a `rotation`."""
    for number in np.flatnonzero(is_turned | has_angle)[:1].tolist():
        sign = "it has a rotation" if is_turned[number] else "its bbox has five values"
        raise InvalidInput(
            f"in {path}, {describe(number)} is an oriented box ({sign}), whose angle 'boxes' "
            "cannot hold; write it as a polygon, or as an upright x, y, width and height"
        )


def _refuse_useless_boxes(boxes: Array, path: Path) -> None:
    if len(boxes) and not boxes[:, 2:].any():
        raise InvalidInput(
            f"no annotation in {path} has a bbox or a segmentation; point 'annotations' at a file "
            "of objects"
        )
    if len(boxes) and boxes.max() <= 1.01 and (boxes % 1).any():
        raise InvalidInput(
            f"all boxes in {path} lie between 0 and 1, so they are shares of the photo; write x, "
            "y, width and height in pixels"
        )


def other_splits(path: Path) -> list[Path]:
    """The files whose name, or else whose folder's, differs from this one's only by its split."""
    spellings = [spelt for split in _SPLITS for spelt in (split, split.title())]
    if _SPLIT.search(path.name):
        others = {path.with_name(_SPLIT.sub(each, path.name)) for each in spellings}
    else:
        folders = (_SPLIT.sub(each, path.parent.name) for each in spellings)
        others = {path.parent.parent / folder / path.name for folder in folders}
    return sorted(each for each in others if each.is_file() and not each.samefile(path))


def _compare_with_other_splits(classes: list[str], path: Path, encoding: str) -> dict[str, str]:
    for other in other_splits(path):
        try:
            listed = read_json(other, _Categories, "COCO", "annotations", encoding).categories
        except (InvalidInput, OSError):  # its own pipeline will say so
            continue
        theirs = list(_names_by_id(listed).values())
        # One list may go on where the other ends.
        for label, (own, their) in enumerate(zip(classes, theirs, strict=False)):
            if composed(own) != composed(their):
                return {
                    "classes": f"label {label} would be {own!r} in {path}, and {their!r} in {other}"
                }
    return {}
