"""The `openpose` recipe."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array, Normalization, Tensor
from batchwell_service.data.imaging import warp
from batchwell_service.recipes.base import Recipe, Selection
from batchwell_service.recipes.openpose import masks
from batchwell_service.recipes.openpose.augmentation import Augmentation, draw_augmentation
from batchwell_service.recipes.openpose.options import OpenPoseOptions
from batchwell_service.recipes.openpose.picture import pose_panels
from batchwell_service.recipes.openpose.skeleton import Joints
from batchwell_service.recipes.packing import warm_up_packing, with_packed
from batchwell_service.recipes.people import cached_photo, filter_people, require_pose_source
from batchwell_service.recipes.recoloring import recolor, warm_up_recoloring


class OpenPoseRecipe(Recipe):
    options_type = OpenPoseOptions
    output_version = 2
    can_cache = True
    picture = staticmethod(pose_panels)

    def __init__(self, options: OpenPoseOptions, source: Any) -> None:
        self._options, self._source = options, require_pose_source(source, "openpose")
        people, self._joints = self._source.people, Joints(self._source.skeleton)
        self._is_counted, dropped, self._left_out_examples = filter_people(
            self._source, options.min_keypoints, options.min_area
        )
        self._is_trained = self._is_counted[people.owners]  # with boxes that were drawn apart
        per_photo = np.diff(np.concatenate(([0], np.cumsum(self._is_counted)))[people.starts])
        self._most_people = int(per_photo.max())
        left_out = {"photos without a person who counts": int((per_photo == 0).sum()), **dropped}
        self.selection = Selection(
            np.flatnonzero(per_photo),
            left_out={reason: count for reason, count in left_out.items() if count},
        )

    def make(self, row: int, rng: np.random.Generator) -> dict[str, Any]:
        options, source, item = self._options, self._source, int(self.selection.items[row])
        photo = cached_photo(source, item)
        people = slice(*source.people.starts[item : item + 2])
        counted = source.people.keypoints[people][self._is_counted[people]]
        poses = self._joints.poses(counted)
        if options.augment:
            transform, is_flipped, hsv_shift = draw_augmentation(
                poses, options, rng, bool(len(self._joints.mirror))
            )
        else:
            transform, is_flipped, hsv_shift = Augmentation(
                warp.fit_inside(photo.shape, options.size)
            )

        image = warp.warp_planes(photo, transform, options.size, options.padding[::-1])
        recolor(image, hsv_shift)
        poses[..., :2] = warp.apply(transform, poses[..., :2]) * (poses[..., 2:] > 0)
        keypoints = np.zeros((self._most_people, *poses.shape[1:]), np.float32)
        keypoints[: len(poses)] = poses[:, self._joints.mirror] if is_flipped else poses
        ignored = masks.ignored_region(source, item, self._is_trained, photo.shape)
        return {
            "image": image[:: 1 if options.channel_order == "bgr" else -1],
            **self._targets(keypoints[: len(poses)]),
            "ignore_mask": masks.loss_weights(ignored, transform, options),
            "keypoints": keypoints,
            "transform": transform.astype(np.float32),
        }

    def pack_for_wire(self, sample: dict[str, Any]) -> dict[str, Any]:
        return with_packed(sample, ("image", "pafs", "heatmaps"))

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
            **self._source.id_columns(self.selection.items[rows]),
            "index": rows,
            "valid": valid,
        }

    def meta(self) -> dict[str, Any]:
        skeleton, grid = self._joints.skeleton, self._options.grid
        joints = len(skeleton.joints)
        return {
            "shapes": {
                "image": [3, *self._options.size],
                "pafs": [2 * len(skeleton.limbs), *grid],
                "heatmaps": [joints + 1, *grid],
                "ignore_mask": list(grid),
                "keypoints": [self._most_people, joints, 3],
                "transform": [2, 3],
            },
            "skeleton": skeleton.described(),
        }

    def notices(self) -> list[str]:
        skeleton = self._joints.skeleton
        no_limbs = "the skeleton has no limbs, so pafs has no channels; give the source 'limbs'"
        return [
            *skeleton.notices,
            *([] if skeleton.limbs else [no_limbs]),
            *self._left_out_examples,
        ]

    def warm_up(self) -> None:
        warp.warm_up_warping()
        warm_up_recoloring()
        warm_up_packing()
        self._targets(np.zeros((1, len(self._joints.skeleton.joints), 3), np.float32))

    def _targets(self, keypoints: Array) -> dict[str, Array]:
        from batchwell_service.recipes.openpose import targets

        options, poses = self._options, keypoints.astype(np.float64)
        layout = (*options.grid, options.stride)
        return {
            "pafs": targets.pafs(poses, self._joints.limbs, *layout, options.paf_sigma),
            "heatmaps": targets.heatmaps(poses, *layout, options.heatmap_sigma),
        }
