"""A set's annotated people: the column `poses` of a source that has keypoints."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from batchwell.wire.batch import Array
from batchwell_service.data.index import Texts
from batchwell_service.data.poses.regions import rasterize
from batchwell_service.data.poses.skeleton import Skeleton


class People(NamedTuple):
    """Every annotation, by item and then in the file's order."""

    starts: Array  # item i has the annotations starts[i] to starts[i + 1]
    keypoints: Array  # (N, K, 3) float32: x, y, visibility; all 0 where unlabelled
    labelled: Array  # how many keypoints each has
    boxes: Array  # (N, 4): x, y, width, height
    areas: Array
    is_crowd: Array
    ids: Array
    category_ids: Array
    owners: Array  # each one's own number; for a box drawn apart from its keypoints, theirs


class Detections(NamedTuple):
    """A detector's boxes, by item and then in the file's order."""

    items: Array
    boxes: Array
    scores: Array
    ids: Array  # places in the detector's file, from 0
    category_ids: Array


class Poses(NamedTuple):
    people: People
    detections: Detections | None
    skeleton: Skeleton
    objections: list[str]  # why its annotations should not be trained on
    image_ids: Array
    image_keys: Texts | None = None  # as JSON, where the file's own ids are not all numbers
    outlines: Texts | None = None  # COCO's segmentations, as JSON; without them, boxes serve
    category_keys: Sequence[Any] = ()  # the file's own ids, where they are not all numbers

    def region(self, numbers: Sequence[int], shape: tuple[int, int]) -> Array:
        """A uint8 (height, width) mask, 1 where any of these annotations lies."""
        outlines, boxes = self.outlines, self.people.boxes
        return rasterize(((outlines[at] if outlines else "[]", boxes[at]) for at in numbers), shape)
