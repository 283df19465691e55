"""A COCO file's annotations as columns, which take far less memory than an object for each."""

import itertools
import re
from array import array
from collections.abc import Iterable, MutableSequence, Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell_service.data.spilled import SpilledTexts

Id = int | float | str
_NOTHING = msgspec.Raw(b"[]")
_POINT_FIELDS = ("keypoints", "foot_kpts", "face_kpts", "lefthand_kpts", "righthand_kpts")
_ROTATION = re.compile(rb'"rotation"\s*:\s*(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)')
_SPACES = b" \n\t\r"
_SPACE, _NEWLINE, _TAB, _RETURN = _SPACES
_AT_ONCE = 1024
_NO_BOX = [0.0] * 4


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    id: Id | None = None
    category_id: Id | None = None
    # These are most of the file, so they stay text until they are needed.
    keypoints: msgspec.Raw = _NOTHING
    segmentation: msgspec.Raw = _NOTHING
    foot_kpts: msgspec.Raw = _NOTHING
    face_kpts: msgspec.Raw = _NOTHING
    lefthand_kpts: msgspec.Raw = _NOTHING
    righthand_kpts: msgspec.Raw = _NOTHING
    attributes: msgspec.Raw = _NOTHING
    bbox: list[float | None] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    num_keypoints: float | None = None
    caption: object = None


class Annotations:
    """In the file's order. Ids are as the file spells them."""

    def __init__(self, annotations: Iterable[Annotation], count: int) -> None:
        """There are at most `count`. Memory is taken only for those that come."""
        self.ids: MutableSequence[Any] = array("q")  # a list, once one is no such number
        self.image_ids: list[Id] = []
        self.category_ids: list[Id | None] = []
        self.captions: list[tuple[Id, str]] = []  # each after its image's id
        # x, y, width and height, which are all 0 where there is no usable box.
        self.boxes = np.zeros((count, 4), np.float32)
        self.areas, self.claimed_keypoints = np.zeros((2, count))  # NaN where there is none
        flags = np.zeros((5, count), bool)
        self.is_crowd, self.has_angle, self.is_rotated, self.has_outline, self.has_keypoints = flags
        self.segmentations, self._points = SpilledTexts(), SpilledTexts()
        rest, known = iter(annotations), dict[Id, Id]()
        while some := list(itertools.islice(rest, _AT_ONCE)):
            at = slice(len(self), len(self) + len(some))
            self._add_ids(some, known)
            self._add_numbers(some, at)
            self._add_texts(some, at)

    def __len__(self) -> int:
        return len(self.ids)

    def keep_only_texts(self) -> None:
        """Lets go of all but the ids, the segmentations and the captions."""
        del self.image_ids, self.category_ids, self._points
        del self.boxes, self.areas, self.claimed_keypoints

    def points(self, number: int, field: str = "keypoints") -> bytes:
        """The field's JSON."""
        return self._points[number].split(b"\0")[_POINT_FIELDS.index(field)]

    def _add_ids(self, some: Sequence[Annotation], known: dict[Id, Id]) -> None:
        ids: list[Any] = [each.id for each in some]
        try:
            self.ids += array("q", ids) if isinstance(self.ids, array) else ids
        except (TypeError, OverflowError):
            self.ids = [*self.ids, *ids]
        # One object for each image's id; but 7.0 would pass for 7.
        image_ids = [each.image_id for each in some]
        self.image_ids += [
            it if type(it) is float else known.setdefault(it, it) for it in image_ids
        ]
        self.category_ids += [each.category_id for each in some]

    def _add_numbers(self, some: Sequence[Annotation], at: slice) -> None:
        given = [each.bbox or _NO_BOX for each in some]
        with np.errstate(over="ignore"):
            boxes = np.array([box if len(box) == 4 else _NO_BOX for box in given], np.float32)
        self.boxes[at] = np.where(np.isfinite(boxes).all(axis=1, keepdims=True), boxes, 0)
        self.has_angle[at] = [len(box) == 5 for box in given]
        self.areas[at] = [each.area or np.nan for each in some]
        self.claimed_keypoints[at] = [each.num_keypoints for each in some]
        self.is_crowd[at] = [bool(each.iscrowd) for each in some]

    def _add_texts(self, some: Sequence[Annotation], at: slice) -> None:
        segmentations = [_without_spaces(each.segmentation) for each in some]
        self.segmentations.extend(segmentations)
        self.has_outline[at] = list(map(_is_outline, segmentations))
        points = [
            (it.keypoints, it.foot_kpts, it.face_kpts, it.lefthand_kpts, it.righthand_kpts)
            for it in some
        ]
        self._points.extend(list(map(b"\0".join, points)))  # no JSON holds that byte
        self.has_keypoints[at] = [
            it.keypoints is not _NOTHING and bool(bytes(it.keypoints).strip(b"[] \t\r\nnul"))
            for it in some
        ]
        self.is_rotated[at] = [
            each.attributes is not _NOTHING and _is_rotated(each.attributes) for each in some
        ]
        self.captions += [(it.image_id, it.caption) for it in some if isinstance(it.caption, str)]


def _without_spaces(raw: msgspec.Raw) -> bytes:
    text = bytes(raw)  # searching it takes a fraction of the time that translating does
    has_spaces = _SPACE in text or _NEWLINE in text or _TAB in text or _RETURN in text
    return text.translate(None, _SPACES) if has_spaces else text


def _is_outline(segmentation: bytes) -> bool:
    """Whether it says more than a box, which some tools write as four or five corners."""
    return len(segmentation.split(b",", 10)) > 10 or b"counts" in segmentation[:50]


def _is_rotated(attributes: msgspec.Raw) -> bool:
    rotation = _ROTATION.search(attributes)
    return bool(rotation and float(rotation[1]) % 180)
