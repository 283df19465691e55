"""Reads a detector's boxes from a COCO results file."""

from pathlib import Path

import msgspec
import numpy as np

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.findings import finding
from batchwell_service.data.poses.people import Detections
from batchwell_service.sources.coco.annotation_file import plain_id, read_json
from batchwell_service.sources.coco.annotations import Id
from batchwell_service.sources.coco.people import Photos, category_numbers


class _Result(msgspec.Struct, gc=False):
    image_id: Id
    bbox: list[float | None] | None  # None also stands for NaN
    category_id: Id | None = None
    score: float | None = 1.0


def _is_box(values: list[float | None]) -> bool:
    box = [value for value in values if value is not None]
    return len(box) == len(values) >= 4 and 0 < min(box[2:4]) <= max(box) < 1e9


def read_detections(
    path: Path, photos: Photos, category_ids: set[Id | None], encoding: str
) -> tuple[Detections, list[str]]:
    results = read_json(path, list[_Result], "COCO results", "detections", encoding)
    kept: list[tuple[int, int]] = []
    left_out: dict[str, list[int]] = {}
    for number, result in enumerate(results):
        image_id, category_id = plain_id(result.image_id), plain_id(result.category_id)
        if category_ids and category_id is not None and category_id not in category_ids:
            wanted = ", ".join(sorted(map(str, category_ids))[:5])
            left_out.setdefault(f"have another category_id than {wanted}", []).append(number)
        elif image_id not in photos.items:
            left_out.setdefault("name an image that is not listed", []).append(number)
        elif not _is_box(result.bbox or []):
            left_out.setdefault("have no box of x, y, width and height", []).append(number)
        elif result.score is None:
            left_out.setdefault("have a score that is no number", []).append(number)
        elif (item := photos.items[image_id]) is not None:
            kept.append((item, number))
    if not kept:
        causes = " and ".join(f"{len(numbers)} {why}" for why, numbers in left_out.items())
        raise InvalidInput(
            f"{path} has no usable box ({causes or 'it has none for these photos'}); "
            "correct the option 'detections'"
        )
    items, numbers = np.array(sorted(kept), np.int64).T
    chosen = [results[number] for number in numbers.tolist()]
    detections = Detections(
        items=items,
        boxes=np.array([(result.bbox or [])[:4] for result in chosen], np.float32),
        scores=np.array([result.score for result in chosen], np.float32),
        ids=numbers,
        category_ids=category_numbers([result.category_id for result in chosen], category_ids),
    )

    def describe(number: int) -> str:
        return f"box {number} of image {results[number].image_id}"

    return detections, [
        notice
        for why, places in left_out.items()
        for notice in finding(places, f"detections {why}, and are left out", describe)
    ]
