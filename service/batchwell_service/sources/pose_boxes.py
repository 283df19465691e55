"""Mends annotations' boxes, so that each person's box holds that person's keypoints."""

from collections.abc import Callable

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.findings import findings
from batchwell_service.data.poses.people import People

_AREA_PER_BOX = 0.53  # the share of its box that a COCO person covers, on average
_MARGIN = 0.125  # what the usual padding of a crop adds to each side
_NEARLY_ALL = 0.9
_NO_CHANCE = 3  # fewer keypoints or boxes than this may fit a wrong reading by chance
_HIDDEN = 1
_LIKE_BOXES, _SAME_BOX = 0.5, 0.99  # intersection over union
_CHUNK = 1 << 12

# How boxes get written wrongly, and what gives the right corner and sides from the corner and
# sides as they were read, and the photo's width and height.
_Reading = Callable[[Array, Array, Array], tuple[Array, Array]]
_MISTAKES: dict[str, _Reading] = {
    "their corner is written where the centre belongs": lambda xy, wh, _: (xy + wh / 2, wh),
    "their centre is written where the corner belongs": lambda xy, wh, _: (xy - wh / 2, wh),
    "they are written in shares of the photo": lambda xy, wh, size: (xy * size, wh * size),
    "they are written in shares of the photo, centre first": lambda xy, wh, size: (
        (xy - wh / 2) * size,
        wh * size,
    ),
}


def mend_people(
    people: People, photo_sizes: Array, has_outline: Array, describe: Callable[[int], str]
) -> list[str]:
    """In place. An area that the file doesn't give is NaN until then. Returns notices."""
    limits, points, cases = _read_rightly(people, photo_sizes)
    items = np.repeat(np.arange(len(photo_sizes)), np.diff(people.starts))
    boxes, has_points = people.boxes, people.labelled > 0
    misses_photo = ((boxes[:, :2] >= limits) | (boxes[:, :2] + boxes[:, 2:] < 0)).any(axis=1)
    is_derived = has_points & (misses_photo | ~boxes[:, 2:].any(axis=1))
    boxes[is_derived] = _extents(people.keypoints[is_derived])
    is_thin = has_points & (boxes[:, 2:] < 1).any(axis=1)
    growth = np.maximum(1 - boxes[is_thin, 2:], 0)
    boxes[is_thin] += np.hstack([-growth / 2, growth])

    everybody = np.arange(len(boxes))
    is_astray = points.are_missed(everybody, boxes)
    is_elsewhere = is_astray.copy()
    is_elsewhere[is_astray] = points.share(everybody[is_astray], boxes[is_astray]) == 0
    boxes[is_elsewhere] = _extents(people.keypoints[is_elsewhere], least=1)
    estimates = _AREA_PER_BOX * boxes[:, 2].astype(np.float64) * boxes[:, 3]
    np.copyto(people.areas, estimates, where=np.isnan(people.areas))
    boxes[is_astray] = _union(boxes[is_astray], _extents(people.keypoints[is_astray]))
    _join_boxes_to_keypoints(people, items, has_outline, points)

    cases |= {
        "annotations have no usable box, so their keypoints give it": is_derived,
        "annotations have a box without area, which gets a minimum size": is_thin,
        "boxes miss most of their own keypoints, and are made to hold them": is_astray,
        "annotations are only the box of a person whose keypoints are another annotation, "
        "and are joined to it": people.owners != everybody,
        "annotations have keypoints outside the photo": points.have_strays,
    }
    return findings(cases, describe)


def mend_objects(people: People, photo_sizes: Array, describe: Callable[[int], str]) -> list[str]:
    """In place. A detector is scored on the file's boxes, so only misread or absent ones change."""
    limits, _, cases = _read_rightly(people, photo_sizes)
    boxes = people.boxes
    is_derived = (people.labelled > 0) & ~boxes[:, 2:].any(axis=1)
    boxes[is_derived] = _extents(people.keypoints[is_derived], least=1)
    shown = np.minimum(boxes[:, :2] + boxes[:, 2:], limits, out=limits)
    shown -= boxes[:, :2].clip(0)
    cases |= {
        "annotations have no usable box, so their keypoints give it": is_derived,
        "boxes have no area within their photo, and are left out": (shown <= 0).any(axis=1),
    }
    return findings(cases, describe)


def _read_rightly(people: People, photo_sizes: Array) -> tuple[Array, "_Points", dict[str, Array]]:
    """Undoes an exporter's mistakes. Returns each one's limits, and what was undone."""
    counts, boxes = np.diff(people.starts), people.boxes
    sizes = np.repeat(photo_sizes[:, ::-1].astype(np.float32), counts, axis=0)
    boxes[:, :2] += np.minimum(boxes[:, 2:], 0)  # drawn from the opposite corner
    boxes[:, 2:] = np.abs(boxes[:, 2:])
    limits, points = np.where(sizes > 0, sizes, np.inf), _Points(people, sizes)
    cases = _correct_mistakes(boxes, sizes, points) if points.counts.any() else {}
    if _are_two_corners(boxes, limits, points):
        notice = "boxes overshoot because they are written as two corners, and are corrected"
        cases[notice] = np.count_nonzero(boxes, axis=1) > 0
        boxes[:, 2:] -= boxes[:, :2]
    return limits, points, cases


class _Points:
    """The keypoints that a box should hold: none outside the photo, nor those marked as hidden.

    COCO's boxes cover only what can be seen. But some sets mark every joint with a 1.
    """

    def __init__(self, people: People, sizes: Array) -> None:
        self._keypoints, visibility = people.keypoints, people.keypoints[..., 2]
        self._wanted = (visibility > 0) & ~people.is_crowd[:, None]
        in_photo = self._wanted
        if in_photo.any():
            photos = np.hstack([0 * sizes, np.where(sizes > 0, sizes, np.float32(1e30))])
            in_photo = self._held(np.arange(len(sizes)), photos, 0)
        self.have_strays: Array = np.count_nonzero(self._wanted & ~in_photo, axis=1) > 0
        seen = in_photo & (visibility != _HIDDEN)
        self._wanted = np.where(seen.any(axis=1, keepdims=True), seen, in_photo)
        self.counts = self._wanted.sum(axis=1, dtype=np.int32)

    def share(self, who: Array, boxes: Array, margin: float = _MARGIN) -> Array:
        """Of each one's keypoints, the share that the matching box holds. 1 if there are none."""
        held, total = self._held(who, boxes, margin).sum(axis=1), self.counts[who]
        return np.where(total > 0, held / total.clip(1), 1)

    def are_missed(self, who: Array, boxes: Array) -> Array:
        """Whether a box misses most of them, and not by a hair."""
        misses: Array = self.share(who, boxes, 0) < 0.5
        misses[misses] = self.share(who[misses], boxes[misses]) < _NEARLY_ALL
        return misses

    def _held(self, who: Array, boxes: Array, margin: float) -> Array:
        slack = margin * boxes[:, 2:] + 1
        low, high = boxes[:, :2] - slack, boxes[:, :2] + boxes[:, 2:] + slack
        held: Array = self._wanted[who]
        for start in range(0, len(who), _CHUNK):
            at = slice(start, start + _CHUNK)
            x, y, _ = self._keypoints[who[at]].transpose(2, 0, 1)
            held[at] &= (x >= low[at, :1]) & (x <= high[at, :1])
            held[at] &= (y >= low[at, 1:]) & (y <= high[at, 1:])
        return held


def _correct_mistakes(boxes: Array, sizes: Array, points: _Points) -> dict[str, Array]:
    """A mistake that explains most boxes is the exporter's, so it is undone in the others too."""
    who = np.flatnonzero(boxes[:, 2:].any(axis=1))
    judged, cases = int(np.count_nonzero(points.counts[who])), {}
    doubted = who[points.share(who, boxes[who]) < _NEARLY_ALL]
    for cause, reading in _MISTAKES.items():
        read = np.hstack(reading(boxes[:, :2], boxes[:, 2:], sizes))
        is_possible = ((read[:, 2:] <= (1 + _MARGIN) * sizes) | (sizes == 0)).all(axis=1)
        fits = points.share(doubted, read[doubted]) >= _NEARLY_ALL
        explained = doubted[fits & is_possible[doubted]]
        if 2 * len(explained) > judged and points.counts[explained].sum() >= _NO_CHANCE:
            is_no_worse = points.share(who, read[who], 0) >= points.share(who, boxes[who], 0)
            wrong = who[is_no_worse & is_possible[who]]
        else:
            explained = explained[points.counts[explained] >= _NO_CHANCE]
            wrong = explained[points.are_missed(explained, boxes[explained])]
        boxes[wrong] = read[wrong]
        who, doubted = np.setdiff1d(who, wrong, True), np.setdiff1d(doubted, wrong, True)
        notice = f"boxes miss their own keypoints because {cause}, and are corrected"
        cases[notice] = np.isin(np.arange(len(boxes)), wrong)
    return cases


def _are_two_corners(boxes: Array, limits: Array, points: _Points) -> bool:
    """Read as a corner and sides, they hold their keypoints, but many reach far past the photo."""
    if not ((boxes[:, :2] <= boxes[:, 2:]) & (boxes[:, 2:] <= limits + 1)).all():
        return False
    who = np.flatnonzero(boxes.any(axis=1))
    first, second, limits = boxes[who, :2], boxes[who, 2:], limits[who]
    overshooting = int((first + second > (1 + _MARGIN) * limits).any(axis=1).sum())
    return overshooting >= max(len(who) / 10, _NO_CHANCE) and bool(
        points.share(who, np.hstack([first, second - first])).mean() >= _NEARLY_ALL
    )


def _join_boxes_to_keypoints(
    people: People, items: Array, has_outline: Array, points: _Points
) -> None:
    """Some tools write a person's box and keypoints as two annotations. The best pairs go first."""
    posed = np.flatnonzero(points.counts)
    bare = np.flatnonzero((people.labelled == 0) & ~people.is_crowd)
    posed_starts = np.searchsorted(items[posed], np.arange(len(people.starts)))
    pairs: list[tuple[float, int, int, bool]] = []
    for part in np.array_split(bare, len(bare) // _CHUNK + 1):
        # Each box without keypoints, beside each person of its photo.
        first, counts = posed_starts[items[part]], np.diff(posed_starts)[items[part]]
        box = np.repeat(part, counts)
        person = posed[np.arange(len(box)) + np.repeat(first - counts.cumsum() + counts, counts)]
        overlap = _overlap(people.boxes[box], people.boxes[person])
        # Two outlines are two people, as in COCO itself.
        may_pair = overlap > np.where(has_outline[box] & has_outline[person], _SAME_BOX, 0)
        box, person, overlap = box[may_pair], person[may_pair], overlap[may_pair]
        extents = _extents(people.keypoints[person], least=1)
        takes_box = (np.abs(people.boxes[person] - extents) <= 2).all(axis=1)
        takes_box &= people.category_ids[box] == people.category_ids[person]
        is_pair = points.share(person, people.boxes[box]) >= _NEARLY_ALL
        # Without an outline, the keypoints' own box may be no more than their padded extent.
        own = people.boxes[person]
        is_inside = _shared(own, people.boxes[box]) >= _NEARLY_ALL * own[:, 2:].prod(axis=1)
        off_centre = own[:, :2] - extents[:, :2] + (own[:, 2:] - extents[:, 2:]) / 2
        is_padded = (np.abs(off_centre) <= 1).all(axis=1)
        is_part = (is_inside | is_padded) & ~has_outline[person]
        is_pair &= takes_box | (overlap >= _LIKE_BOXES) | is_part
        columns = (each[is_pair].tolist() for each in (-overlap, box, person, takes_box))
        pairs += zip(*columns, strict=True)
    joined: set[int] = set()
    for _, its_box, its_person, is_taken in sorted(pairs):
        if joined.isdisjoint((its_box, its_person)):
            joined.update((its_box, its_person))
            people.owners[its_box] = its_person
            if is_taken:
                people.boxes[its_person] = people.boxes[its_box]
                people.areas[its_person] = people.areas[[its_box, its_person]].max()


def _extents(keypoints: Array, least: float = 0) -> Array:
    points, is_labelled = keypoints[..., :2], keypoints[..., 2:] > 0
    low = np.min(points, axis=1, where=is_labelled, initial=np.inf)
    high = np.max(points, axis=1, where=is_labelled, initial=-np.inf)
    return np.hstack([low, np.maximum(high - low, least)])


def _union(first: Array, second: Array) -> Array:
    low = np.minimum(first[:, :2], second[:, :2])
    high = np.maximum(first[:, :2] + first[:, 2:], second[:, :2] + second[:, 2:])
    return np.hstack([low, high - low])


def _shared(first: Array, second: Array) -> Array:
    sides = first[:, 2:] + second[:, 2:] - _union(first, second)[:, 2:]
    area: Array = sides.clip(0).prod(axis=1, dtype=np.float64)
    return area


def _overlap(first: Array, second: Array) -> Array:
    """Intersection over union."""
    shared = _shared(first, second)
    a, b = (each[:, 2:].prod(axis=1, dtype=np.float64) for each in (first, second))
    overlap: Array = shared / np.maximum(a + b - shared, 1e-9)
    return overlap
