"""What the `openpose` and `topdown` recipes share."""

from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data import kinds
from batchwell_service.data.geometry import Warp
from batchwell_service.data.items import Photo, View
from batchwell_service.data.poses.people import Poses
from batchwell_service.recipes.base import Needs, Recipe
from batchwell_service.sources.base import Source
from batchwell_service.transforms.base import Setting
from batchwell_service.transforms.hsv_shift import HsvShift, Shift


class PoseRecipe(Recipe):
    source_needs = Needs(
        {"image": kinds.Picture, "keypoints": kinds.Keypoints},
        ["poses"],
        "keypoints; use a source of type coco or yolo",
    )

    def __init__(self, options: Any, source: Source) -> None:
        self._source, self._is_bgr = source, options.channel_order == "bgr"
        self._poses: Poses = source.index_columns["poses"]
        self._picture = kinds.Picture(
            shape=(3, *options.size),
            is_sparse=True,  # by its padding
            channel_order=options.channel_order,
            mean=options.mean,
            std=options.std,
        )
        self._recoloring = HsvShift(options, Setting({"image": self._picture}))

    def row_columns(self, rows: Array) -> dict[str, Any]:
        items, of_mix = self.selection.items[rows], self._source.index_columns.get("source")
        return self._poses.id_columns(items) | (
            {} if of_mix is None else {"source": of_mix[items].astype(np.int64)}
        )

    def warm_up(self) -> None:
        dot = View(Photo.of(np.zeros((1, 1, 3), np.uint8)))
        self._image(dot, Warp(np.eye(2, 3), (1, 1), (0, 0, 0)), (0, 0, 0))

    def _image(self, view: View, geometry: Warp, shift: Shift | None) -> dict[str, Any]:
        planes = geometry.picture(view)
        return self._recoloring.apply({"image": planes if self._is_bgr else planes[::-1]}, shift)
