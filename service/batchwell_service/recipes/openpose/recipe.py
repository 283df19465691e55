"""The `openpose` recipe."""

from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data import kinds
from batchwell_service.data.geometry import Warp
from batchwell_service.data.imaging.warp import fit_inside
from batchwell_service.data.items import View
from batchwell_service.data.poses.filters import filter_people
from batchwell_service.data.selection import Selection
from batchwell_service.recipes.openpose import masks
from batchwell_service.recipes.openpose.augmentation import draw_augmentation
from batchwell_service.recipes.openpose.options import OpenPoseOptions
from batchwell_service.recipes.openpose.skeleton import Joints
from batchwell_service.recipes.pose import PoseRecipe
from batchwell_service.sources.base import Source


class OpenPoseRecipe(PoseRecipe):
    options_type = OpenPoseOptions
    output_version = 2

    def __init__(self, options: OpenPoseOptions, source: Source) -> None:
        super().__init__(options, source)
        self._options, self._joints = options, Joints(self._poses.skeleton)
        self._is_counted, dropped, self._left_out_examples = filter_people(
            self._poses, source.name, options.min_keypoints, options.min_area
        )
        people = self._poses.people
        self._is_trained = self._is_counted[people.owners]  # with boxes that were drawn apart
        per_photo = np.diff(np.concatenate(([0], np.cumsum(self._is_counted)))[people.starts])
        self._most_people = int(per_photo.max())
        rows = Selection.of(len(source))
        if not options.keep_empty:
            rows = rows.where(per_photo > 0, "photos without a person who counts")
        self.selection = rows.noting(dropped)
        joints, limbs = len(self._joints.skeleton.joints), len(self._joints.limbs)
        stride, grid = options.stride, options.grid
        cells: Any = {"step": (stride, stride), "offset": (stride - 1) / 2, "is_sparse": True}
        self.field_kinds = {
            "image": self._picture,
            "pafs": kinds.Vectors(shape=(2 * limbs, *grid), **cells),
            "heatmaps": kinds.Heatmaps(shape=(joints + 1, *grid), has_background=True, **cells),
            "ignore_mask": kinds.Weights(shape=grid, **cells),
            "keypoints": kinds.Keypoints(shape=(self._most_people, joints, 3), is_sparse=True),
            "transform": kinds.Array(shape=(2, 3)),
        }

    def make(self, row: int, rng: np.random.Generator) -> dict[str, Any]:
        options, number, mirror = self._options, int(self.selection.items[row]), self._joints.mirror
        item = self._source.read_item(number)
        view, people = View(item["image"]), range(*self._poses.people.starts[number : number + 2])
        shape = view.size
        poses = self._joints.poses(item["keypoints"][self._is_counted[people.start : people.stop]])
        if options.augment:
            geometry, shift = draw_augmentation(poses, shape, options, rng, len(mirror) > 0)
        else:
            matrix = fit_inside(shape, options.size)
            geometry, shift = Warp(matrix, options.size, options.padding), None
        image = self._image(view, geometry, shift)
        keypoints = np.zeros((self._most_people, *poses.shape[1:]), np.float32)
        keypoints[: len(poses)] = geometry.keypoints(poses, mirror)
        ignored = masks.ignored_region(self._poses, item, people, self._is_trained, shape)
        return {
            **image,
            **self._targets(keypoints[: len(poses)]),
            "ignore_mask": masks.loss_weights(ignored, geometry.matrix, options),
            "keypoints": keypoints,
            "transform": geometry.matrix.astype(np.float32),
        }

    def meta(self) -> dict[str, Any]:
        counted = self._poses.people.category_ids[self._is_counted]
        return {
            "skeleton": self._joints.skeleton.described(),
            "source_joints": self._joints.of_source,
            "category_ids": list(self._poses.category_keys) or np.unique(counted).tolist(),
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
        super().warm_up()
        self._targets(np.zeros((1, len(self._joints.skeleton.joints), 3), np.float32))

    def _targets(self, keypoints: Array) -> dict[str, Array]:
        from batchwell_service.recipes.openpose import targets

        options, poses = self._options, keypoints.astype(np.float64)
        layout = (*options.grid, options.stride)
        return {
            "pafs": targets.pafs(poses, self._joints.limbs, *layout, options.paf_sigma),
            "heatmaps": targets.heatmaps(poses, *layout, options.heatmap_sigma),
        }
