"""Why a COCO file's annotations would train a pose model on less than its author meant."""

import re
from collections.abc import Iterable
from pathlib import Path

from batchwell_service.sources.coco.annotation_file import Annotation, CocoFile, Id, plain_id


def find_objections(
    coco: CocoFile, category_ids: set[Id | None], wanted: str | None, path: Path
) -> list[str]:
    """`category_ids` are the categories in use, and `wanted` is the option that chose them."""
    names = {plain_id(each.id): each.name for each in coco.categories}
    used = {each.category_id for each in coco.annotations} if category_ids else set()
    foreign = {each for each in used if each is not None and plain_id(each) not in category_ids}
    own = [each for each in coco.annotations if each.category_id not in foreign]
    others = [each for each in coco.annotations if each.category_id in foreign]
    if own:  # then leaving out the others loses only keypoints, and only those not chosen against
        others = [each for each in others if wanted is None and _is_posed(each)]
    listed = _some(f"{key!r} for {name!r}" for key, name in names.items())
    if unknown := [each for each in others if plain_id(each.category_id) not in names]:
        return [
            f"{_counted(unknown, path)}, which is not among its categories ({listed}); "
            "correct the ids" + (", or leave these out with the option 'category'" if own else "")
        ]
    if others and wanted is not None:
        return [f"no annotation in {path} has the category {wanted!r}; correct 'category'"]
    if posed := list(filter(_is_posed, others)):
        return [
            f"{_counted(posed, path)}, whose category names no joints, though they have "
            f"keypoints; choose a category with the option 'category' ({listed})"
        ]
    image_ids = {plain_id(image.id) for image in coco.images}
    if own and not any(plain_id(each.image_id) in image_ids for each in own):
        return [
            f"no annotation in {path} has the id of one of its images: their image_id is "
            f"{_some(repr(each.image_id) for each in own)}, and the images' id is "
            f"{_some(repr(image.id) for image in coco.images)}; correct the ids"
        ]
    return []


def _is_posed(annotation: Annotation) -> bool:
    return not annotation.iscrowd and bool(re.search(b"[1-9]", annotation.keypoints))


def _counted(annotations: list[Annotation], path: Path) -> str:
    ids = _some(repr(each.category_id) for each in annotations)
    return f"{len(annotations)} annotations in {path} have the category_id {ids}"


def _some(texts: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    return ", ".join(distinct[:5] + ["..."] * (len(distinct) > 5))
