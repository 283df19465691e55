"""Why a COCO file's annotations would train a pose model on less than its author meant."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from batchwell_service.sources.coco.annotation_file import CocoFile, plain_id
from batchwell_service.sources.coco.annotations import Annotations, Id


def find_objections(
    coco: CocoFile, category_ids: set[Id | None], wanted: str | None, path: Path
) -> list[str]:
    """`category_ids` are the categories in use, and `wanted` is the option that chose them."""
    names = {plain_id(each.id): each.name for each in coco.categories}
    annotations = coco.annotations
    categories, their_images = annotations.category_ids, annotations.image_ids
    used = set(categories) if category_ids else set()
    foreign = {each for each in used if each is not None and plain_id(each) not in category_ids}
    is_foreign = np.fromiter(map(foreign.__contains__, categories), bool, len(categories))
    own, others = np.flatnonzero(~is_foreign).data, np.flatnonzero(is_foreign).tolist()
    if own:  # then leaving out the others loses only keypoints, and only those not chosen against
        others = [each for each in others if wanted is None and _is_posed(annotations, each)]
    listed = _some(f"{key!r} for {name!r}" for key, name in names.items())
    if unknown := [each for each in others if plain_id(categories[each]) not in names]:
        return [
            f"{_counted(unknown, categories, path)}, which is not among its categories "
            f"({listed}); correct the ids"
            + (", or leave these out with the option 'category'" if own else "")
        ]
    if others and wanted is not None:
        return [f"no annotation in {path} has the category {wanted!r}; correct 'category'"]
    if posed := [each for each in others if _is_posed(annotations, each)]:
        return [
            f"{_counted(posed, categories, path)}, whose category names no joints, though they "
            f"have keypoints; choose a category with the option 'category' ({listed})"
        ]
    image_ids = {plain_id(image.id) for image in coco.images}
    if own and not any(plain_id(their_images[each]) in image_ids for each in own):
        return [
            f"no annotation in {path} has the id of one of its images: their image_id is "
            f"{_some(repr(their_images[each]) for each in own)}, and the images' id is "
            f"{_some(repr(image.id) for image in coco.images)}; correct the ids"
        ]
    return []


def _is_posed(annotations: Annotations, number: int) -> bool:
    may_be = annotations.has_keypoints[number] and not annotations.is_crowd[number]
    return bool(may_be and re.search(b"[1-9]", annotations.points(number)))


def _counted(numbers: list[int], categories: list[Id | None], path: Path) -> str:
    ids = _some(repr(categories[each]) for each in numbers)
    return f"{len(numbers)} annotations in {path} have the category_id {ids}"


def _some(texts: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    return ", ".join(distinct[:5] + ["..."] * (len(distinct) > 5))
