"""The `topdown` recipe."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array, Normalization, Tensor
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.imaging import warp
from batchwell_service.data.poses.joint_names import body_halves
from batchwell_service.data.poses.skeleton import find_joint
from batchwell_service.recipes.base import Recipe, Selection
from batchwell_service.recipes.packing import warm_up_packing, with_packed
from batchwell_service.recipes.people import cached_photo, filter_people, require_pose_source
from batchwell_service.recipes.recoloring import draw_hsv_shift, recolor, warm_up_recoloring
from batchwell_service.recipes.topdown.crop import Halves, augmented, padded_box, transform_of
from batchwell_service.recipes.topdown.options import TopDownOptions
from batchwell_service.recipes.topdown.picture import person_panels
from batchwell_service.recipes.topdown.targets import Encoder
from batchwell_service.sources.pose import Detections


class TopDownRecipe(Recipe):
    """A row is an annotated person or, if the source has detections, a detector's box."""

    options_type = TopDownOptions
    can_cache = True
    picture = staticmethod(person_panels)

    def __init__(self, options: TopDownOptions, source: Any) -> None:
        self._options, self._source = options, require_pose_source(source, "topdown")
        self._skeleton, self._detections = self._source.skeleton, self._source.detections
        self._table = self._detections or self._source.people
        self._notices = list(self._skeleton.notices)
        if self._detections:
            self._select_detections(self._detections)
        else:
            self._select_people()
        joints = self._skeleton.joints
        self._encoder = Encoder(options, len(joints))
        self._joint_weights = _joint_weights(options.joint_weights, joints)
        self._mirror = np.array(self._skeleton.mirror or ())
        self._halves = _halves(options.lower_body, joints)
        can_halve = options.half_body_probability and len(joints) >= options.half_body_min_keypoints
        if can_halve and not self._halves.lower and not self._detections:
            self._notices.append(
                "no joint's name tells of a lower body, so there are no half-body crops; "
                "set 'lower_body'"
            )

    def _select_people(self) -> None:
        options, starts = self._options, self._source.people.starts
        if options.min_box_score is not None:
            raise InvalidInput(
                "min_box_score needs a detector's boxes; give the source 'detections'"
            )
        filtered = filter_people(self._source, options.min_keypoints, options.min_area)
        self._numbers = np.flatnonzero(filtered.is_counted)
        self._notices += filtered.notices
        items = np.searchsorted(starts[1:], self._numbers, "right")
        signature = fingerprint(self._numbers)
        self.selection = Selection(items, left_out=filtered.dropped, signature=signature)

    def _select_detections(self, detections: Detections) -> None:
        least = self._options.min_box_score
        if not self._skeleton.joints:
            raise InvalidInput("the annotation file names no joints; give the source 'joints'")
        self._numbers = np.flatnonzero(detections.scores >= (-np.inf if least is None else least))
        if not len(self._numbers):
            raise InvalidInput(
                f"no detection has a score of {least} or more (min_box_score); lower that option"
            )
        dropped = len(detections.scores) - len(self._numbers)
        reason = f"detections with a score under {least} (min_box_score)"
        self.selection = Selection(
            detections.items[self._numbers],
            left_out={reason: dropped} if dropped else {},
            signature=fingerprint(self._numbers, detections.boxes),
        )

    def make(self, row: int, rng: np.random.Generator) -> dict[str, Array]:
        options, number = self._options, self._numbers[row]
        photo = cached_photo(self._source, int(self.selection.items[row]))
        box, hsv_shift = self._table.boxes[number].tolist(), None
        if self._detections:
            pose = np.zeros((len(self._joint_weights), 3), np.float32)
            crop = padded_box(box, None, options)
        else:
            pose, crop = (
                self._source.people.keypoints[number],
                padded_box(box, photo.shape, options),
            )
            if options.augment:
                crop = augmented(crop, pose, self._halves, bool(len(self._mirror)), options, rng)
                hsv_shift = draw_hsv_shift(options, rng)
        transform = transform_of(crop, options)
        padding = options.padding[::-1]
        image = warp.warp_planes(photo, transform, options.size, padding, options.antialias)
        recolor(image, hsv_shift)
        keypoints = pose[self._mirror] if crop.is_flipped else pose.copy()
        keypoints[:, :2] = warp.apply(transform, keypoints[:, :2]) * (keypoints[:, 2:] > 0)
        return {
            "image": image[:: 1 if options.channel_order == "bgr" else -1],
            **self._encoder.encode(keypoints),
            "keypoints": keypoints,
            "transform": transform,
        }

    def pack_for_wire(self, sample: dict[str, Any]) -> dict[str, Any]:
        return with_packed(sample, ("image", *self._encoder.shapes))

    def collate(self, samples: Sequence[dict[str, Array]], rows: Array, valid: Array) -> Any:
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        numbers, options = self._numbers[rows], self._options
        weights = np.stack(columns["keypoint_weights"]) * self._joint_weights * valid[:, None]
        scores = self._detections.scores[numbers] if self._detections else np.ones(len(rows))
        return {
            "image": Tensor(
                columns["image"], normalization=Normalization(options.mean, options.std)
            ),
            **{key: Tensor(columns[key], "lz4") for key in self._encoder.shapes},
            "keypoints": np.stack(columns["keypoints"]),
            "keypoint_weights": weights,
            "transform": np.array(columns["transform"], np.float32),
            **self._source.id_columns(self.selection.items[rows]),
            "annotation_id": self._table.ids[numbers],
            "category_id": self._table.category_ids[numbers],
            "box_score": scores.astype(np.float32),
            "index": rows,
            "valid": valid,
        }

    def meta(self) -> dict[str, Any]:
        joints = len(self._joint_weights)
        return {
            "shapes": {
                "image": [3, *self._options.size],
                **self._encoder.shapes,
                "keypoints": [joints, 3],
                "keypoint_weights": [joints],
                "transform": [2, 3],
            },
            "skeleton": self._skeleton.described(),
            "sigma": list(self._options.sigmas),
        }

    def notices(self) -> list[str]:
        return self._notices

    def warm_up(self) -> None:
        warp.warm_up_warping()
        warm_up_recoloring()
        warm_up_packing()
        self._encoder.encode(np.zeros((len(self._joint_weights), 3), np.float32))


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
