"""The `openpose` recipe."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell._errors import InvalidInput
from batchwell._wire.batch import Array, Normalization, Tensor
from batchwell_service.imaging import warp
from batchwell_service.recipes.base import Recipe, Selection
from batchwell_service.recipes.openpose import masks, skeleton
from batchwell_service.recipes.openpose.augmentation import Augmentation, draw_augmentation
from batchwell_service.recipes.openpose.options import OpenPoseOptions
from batchwell_service.recipes.openpose.picture import pose_panels
from batchwell_service.sources.pose import People, PoseSource


class OpenPoseRecipe(Recipe):
    options_type = OpenPoseOptions
    picture = staticmethod(pose_panels)

    def __init__(self, options: OpenPoseOptions, source: Any) -> None:
        if not isinstance(source, PoseSource):
            raise InvalidInput("the openpose recipe needs keypoints; use a source of type coco")
        self._options, self._source = options, source
        people = source.people
        self._is_counted, dropped = _filter_people(people, options)
        self._places = skeleton.places_of(source.joints)
        per_photo = np.diff(np.concatenate(([0], np.cumsum(self._is_counted)))[people.starts])
        self._most_people = int(per_photo.max())
        left_out = {"photos without a person who counts": int((per_photo == 0).sum()), **dropped}
        self.selection = Selection(
            np.flatnonzero(per_photo),
            left_out={reason: count for reason, count in left_out.items() if count},
        )

    def make(self, row: int, rng: np.random.Generator) -> dict[str, Any]:
        options, source, item = self._options, self._source, int(self.selection.items[row])
        photo = source.image(item)
        people = slice(*source.people.starts[item : item + 2])
        counted = source.people.keypoints[people][self._is_counted[people]]
        poses = skeleton.with_neck(counted, self._places)
        if options.augment:
            transform, is_flipped, hsv_shift = draw_augmentation(poses, options, rng)
        else:
            transform, is_flipped, hsv_shift = Augmentation(
                warp.fit_inside(photo.shape, options.size)
            )

        image = warp.planes(warp.warp_image(photo, transform, options.size, options.padding[::-1]))
        if hsv_shift:
            from batchwell_service.imaging.color import shift_hsv

            shift_hsv(image, *hsv_shift)
        poses[..., :2] = warp.apply(transform, poses[..., :2]) * (poses[..., 2:] > 0)
        keypoints = np.zeros((self._most_people, *poses.shape[1:]), np.float32)
        keypoints[: len(poses)] = poses[:, skeleton.MIRRORED] if is_flipped else poses
        ignored = masks.ignored_pixels(source, item, self._is_counted, photo.shape[:2])
        return {
            "image": image[:: 1 if options.channel_order == "bgr" else -1],
            **self._targets(keypoints[: len(poses)]),
            "ignore_mask": masks.loss_weights(ignored, transform, options),
            "keypoints": keypoints,
            "transform": transform.astype(np.float32),
        }

    def collate(self, samples: Sequence[dict[str, Any]], rows: Array, valid: Array) -> Any:
        def column(key: str) -> list[Array]:
            return [sample[key] for sample in samples]

        normalization = Normalization(self._options.mean, self._options.std)
        weights = np.stack(column("ignore_mask")) * valid[:, None, None]
        return {
            "image": Tensor(column("image"), normalization=normalization),
            "pafs": Tensor(column("pafs"), "lz4"),
            "heatmaps": Tensor(column("heatmaps"), "lz4"),
            "ignore_mask": Tensor(weights, "lz4"),
            "keypoints": Tensor(np.stack(column("keypoints")), "lz4"),
            "transform": np.stack(column("transform")),
            "image_id": self._source.image_ids[self.selection.items[rows]],
            "index": rows,
            "valid": valid,
        }

    def meta(self) -> dict[str, Any]:
        joints, grid = len(skeleton.JOINTS), self._options.grid
        return {
            "shapes": {
                "image": [3, *self._options.size],
                "pafs": [2 * len(skeleton.LIMBS), *grid],
                "heatmaps": [joints + 1, *grid],
                "ignore_mask": list(grid),
                "keypoints": [self._most_people, joints, 3],
                "transform": [2, 3],
            },
            "skeleton": {
                "joints": list(skeleton.JOINTS),
                "limbs": skeleton.LIMBS.tolist(),
                "flip_pairs": [[a, b] for a, b in enumerate(skeleton.MIRRORED.tolist()) if a < b],
            },
        }

    def warm_up(self) -> None:
        from batchwell_service.imaging.color import shift_hsv

        shift_hsv(np.zeros((3, 1, 1), np.uint8), 0, 0, 0)
        self._targets(np.zeros((1, len(skeleton.JOINTS), 3), np.float32))

    def _targets(self, keypoints: Array) -> dict[str, Array]:
        from batchwell_service.recipes.openpose import targets

        options, poses = self._options, keypoints.astype(np.float64)
        layout = (*options.grid, options.stride)
        return {
            "pafs": targets.pafs(poses, skeleton.LIMBS, *layout, options.paf_sigma),
            "heatmaps": targets.heatmaps(poses, *layout, options.heatmap_sigma),
        }


def _filter_people(people: People, options: OpenPoseOptions) -> tuple[Array, dict[str, int]]:
    """Who counts, and how many each filter removes."""
    if not people.labelled.any():
        lack = "labelled keypoints" if len(people.labelled) else "annotations"
        raise InvalidInput(
            f"the annotation file has no {lack}, so it cannot train a pose model; "
            "point 'annotations' at a keypoints export"
        )
    filters = {
        "crowd regions (iscrowd)": people.is_crowd,
        f"people with under {options.min_keypoints} keypoints (min_keypoints)": (
            people.labelled < options.min_keypoints
        ),
        f"people with an area of at most {options.min_area:g} (min_area)": (
            people.areas <= options.min_area
        ),
    }
    is_counted, dropped = np.ones(len(people.areas), bool), {}
    for reason, fails in filters.items():
        dropped[reason] = int((is_counted & fails).sum())
        is_counted &= ~fails
    if not is_counted.any():
        reasons = " and ".join(f"{count} {reason}" for reason, count in dropped.items() if count)
        raise InvalidInput(f"the filters leave no person: they remove {reasons}; lower that option")
    return is_counted, dropped
