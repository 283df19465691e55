"""What the sources of annotated photos give a recipe that needs `boxes`."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.findings import finding
from batchwell_service.base.lazy_arrays import LazyArray
from batchwell_service.data import kinds
from batchwell_service.data.items import Item
from batchwell_service.data.poses.people import People
from batchwell_service.data.poses.regions import Outline
from batchwell_service.data.poses.skeleton import Skeleton
from batchwell_service.sources.pose import PoseSource


class ObjectSource(PoseSource):
    """The `category_ids` of its people are labels: places in `classes`."""

    field_kinds = PoseSource.field_kinds | {
        "boxes": kinds.Boxes(),
        "labels": kinds.ObjectValues(),
        "annotation_ids": kinds.ObjectValues(),
        "iscrowd": kinds.ObjectValues(),
        "masks": kinds.ObjectMasks(on_request=True),
    }

    def set_facts(self) -> dict[str, Any]:
        return {"has_labels": False, **self.index.facts["objects"]}

    def read_item(self, item: int) -> Item:
        people = self.poses.people
        own = slice(*people.starts[item : item + 2].tolist())
        boxes = people.boxes[own]
        return super().read_item(item) | {
            "boxes": np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
            "labels": people.category_ids[own],
            "annotation_ids": people.ids[own],
            "iscrowd": people.is_crowd[own],
            "masks": _Outlines(self.poses.outlines, boxes, own.start),
        }


class _Outlines:
    """An item's, each read when it is asked for."""

    def __init__(self, texts: Any, boxes: Array, first: int) -> None:
        self._texts, self._boxes, self._first = texts, boxes, first

    def __len__(self) -> int:
        return len(self._boxes)

    def __getitem__(self, number: int) -> Outline:
        box = self._boxes[number]
        return Outline(self._texts[self._first + number], box)


def is_bare(lengths: Array) -> Array:
    """Of segmentations whose JSON is so long, which say nothing."""
    return lengths <= len("null")  # or [], {} or [[]]


def object_facts(
    classes: list[str],
    category_ids: list[Any],
    skeleton: Skeleton,
    objections: dict[str, str],
    lacks_outline: Array,
    describe: Callable[[int], str],
) -> dict[str, Any]:
    """`objections` says why `keypoints` are refused, `boxes` need masks or `classes` are needed."""
    bare = np.flatnonzero(lacks_outline)
    if len(bare) and lacks_outline.all():
        objections["masks"] = (
            "no annotation has a polygon or a run-length mask; export the set for segmentation"
        )
    what = "annotations have no segmentation, so their masks are their boxes"
    return {
        "skeleton": skeleton,
        "objections": [],
        "categories": dict(zip(map(str, range(len(classes))), classes, strict=True)),
        "objects": {
            "classes": classes,
            "category_ids": category_ids,
            "objections": objections,
            "mask_notices": finding(bare, what, describe),
        },
    }


def object_targets(people: People) -> Array:
    """What names these annotations in a checkpoint."""
    return cast(Array, _Targets(people))


class _Targets(LazyArray):
    """The bits of a float64 table with each one's box and label, which is never held whole."""

    def __init__(self, people: People) -> None:
        super().__init__(5 * len(people.boxes))
        self._people = people

    def _at(self, places: Array) -> Array:
        (rows, columns), people = np.divmod(places, 5), self._people
        sides = people.boxes[rows, columns % 4].astype(np.float64)
        return np.where(columns < 4, sides, people.category_ids[rows]).view(np.int64)
