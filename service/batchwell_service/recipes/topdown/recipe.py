"""The `topdown` recipe."""

from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data import kinds
from batchwell_service.data.geometry import Warp
from batchwell_service.data.items import View
from batchwell_service.data.poses.filters import filter_people
from batchwell_service.data.poses.joint_names import body_halves
from batchwell_service.data.poses.people import Detections
from batchwell_service.data.poses.skeleton import find_joint
from batchwell_service.data.selection import Selection
from batchwell_service.recipes.pose import PoseRecipe, draw_shift
from batchwell_service.recipes.topdown.crop import Halves, augmented, padded_box, transform_of
from batchwell_service.recipes.topdown.options import TopDownOptions
from batchwell_service.recipes.topdown.targets import Encoder
from batchwell_service.sources.base import Source


class TopDownRecipe(PoseRecipe):
    """A row is an annotated person or, if the source has detections, a detector's box."""

    options_type = TopDownOptions

    def __init__(self, options: TopDownOptions, source: Source) -> None:
        super().__init__(options, source)
        self._options, self._skeleton = options, self._poses.skeleton
        self._detections = self._poses.detections
        self._table = self._detections or self._poses.people
        self._notices = list(self._skeleton.notices)
        if self._detections:
            self._select_detections(self._detections)
        else:
            self._select_people()
        joints = self._skeleton.joints
        self._encoder = Encoder(options, len(joints))
        scale = tuple(_joint_weights(options.joint_weights, joints).tolist())
        self.field_kinds = {
            "image": self._picture,
            **self._encoder.field_kinds,
            "keypoints": kinds.Keypoints(shape=(len(joints), 3)),
            "keypoint_weights": kinds.Weights(shape=(len(joints),), scale=scale),
            "transform": kinds.Array(shape=(2, 3), dtype="float32"),
        }
        self._nobody = np.zeros((len(joints), 3), np.float32)
        self._mirror = np.array(self._skeleton.mirror or ())
        self._halves = _halves(options.lower_body, joints)
        can_halve = options.half_body_probability and len(joints) >= options.half_body_min_keypoints
        if can_halve and not self._halves.lower and not self._detections:
            self._notices.append(
                "no joint's name tells of a lower body, so there are no half-body crops; "
                "set 'lower_body'"
            )

    def _select_people(self) -> None:
        options, starts = self._options, self._poses.people.starts
        if options.min_box_score is not None:
            raise InvalidInput(
                "min_box_score needs a detector's boxes; give the source 'detections'"
            )
        filtered = filter_people(
            self._poses, self._source.name, options.min_keypoints, options.min_area
        )
        self._numbers = np.flatnonzero(filtered.is_counted)
        self._notices += filtered.notices
        items = np.searchsorted(starts[1:], self._numbers, "right")
        signature = fingerprint(self._numbers)
        self.selection = Selection(items, left_out=filtered.dropped, signature=signature)

    def _select_detections(self, detections: Detections) -> None:
        least = self._options.min_box_score
        if not self._skeleton.joints:
            raise InvalidInput("the annotation file names no joints; give the source 'joints'")
        is_kept = detections.scores >= (-np.inf if least is None else least)
        self._numbers = np.flatnonzero(is_kept)
        if not len(self._numbers):
            raise InvalidInput(
                f"no detection has a score of {least} or more (min_box_score); lower that option"
            )
        rows = Selection(detections.items, signature=fingerprint(self._numbers, detections.boxes))
        self.selection = rows.where(
            is_kept, f"detections with a score under {least} (min_box_score)"
        )

    def make(self, row: int, rng: np.random.Generator) -> dict[str, Array]:
        options, number = self._options, self._numbers[row]
        view = View(self._source.read_item(int(self.selection.items[row]))["image"])
        box, shift = self._table.boxes[number].tolist(), None
        if self._detections:
            pose, crop = self._nobody, padded_box(box, None, options)
        else:
            pose, crop = self._poses.people.keypoints[number], padded_box(box, view.size, options)
            if options.augment:
                crop = augmented(crop, pose, self._halves, bool(len(self._mirror)), options, rng)
                shift = draw_shift(options, rng)
        matrix = transform_of(crop, options)
        geometry = Warp(matrix, options.size, options.padding, crop.is_flipped, options.antialias)
        keypoints = geometry.keypoints(pose, self._mirror)
        return {
            **self._image(view, geometry, shift),
            **self._encoder.encode(keypoints),
            "keypoints": keypoints,
            "transform": matrix,
        }

    def row_columns(self, rows: Array) -> dict[str, Any]:
        numbers = self._numbers[rows]
        scores = self._detections.scores[numbers] if self._detections else np.ones(len(rows))
        return super().row_columns(rows) | {
            "annotation_id": self._table.ids[numbers],
            "category_id": self._table.category_ids[numbers],
            "box_score": scores.astype(np.float32),
        }

    def meta(self) -> dict[str, Any]:
        return {"skeleton": self._skeleton.described(), "sigma": list(self._options.sigmas)}

    def notices(self) -> list[str]:
        return self._notices

    def warm_up(self) -> None:
        super().warm_up()
        self._encoder.encode(self._nobody)


def _joint_weights(given: dict[str, float] | list[float], joints: list[str]) -> Array:
    if isinstance(given, list):
        if len(given) != len(joints):
            raise InvalidInput(
                f"joint_weights lists {len(given)} values for {len(joints)} joints; give one each"
            )
        return np.array(given, np.float32)
    weights = np.ones(len(joints), np.float32)
    for name, weight in given.items():
        weights[find_joint(joints, name, "joint_weights")] = weight
    return weights


def _halves(lower_body: list[str] | None, joints: list[str]) -> Halves:
    if lower_body is None:
        return Halves(*body_halves(joints))
    lower = sorted({find_joint(joints, name, "lower_body") for name in lower_body})
    return Halves([at for at in range(len(joints)) if at not in lower], lower)
