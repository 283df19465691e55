"""What the `openpose` and `topdown` recipes share."""

import json
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data import draws, kinds
from batchwell_service.data.geometry import Warp
from batchwell_service.data.items import Photo, View
from batchwell_service.data.poses.people import Poses
from batchwell_service.recipes.base import Needs, Recipe
from batchwell_service.sources.base import Source

Shift = tuple[int, int, int]  # of hue, saturation and value


def draw_shift(options: Any, rng: np.random.Generator) -> Shift | None:
    is_recolored = draws.chance(rng, options.color_probability)
    limits = (options.max_hue_shift, options.max_saturation_shift, options.max_value_shift)
    hue, saturation, value = (draws.integer(rng, -limit, limit) for limit in limits)
    return (hue, saturation, value) if is_recolored else None


def id_columns(source: Source, items: Array) -> dict[str, Any]:
    """What names these annotated photos in a batch."""
    poses, of_mix = source.index_columns.get("poses"), source.index_columns.get("source")
    columns: dict[str, Any] = {"image_id": poses.image_ids[items] if poses else items}
    if poses and poses.image_keys:
        columns["image_key"] = [json.loads(poses.image_keys[item]) for item in items.tolist()]
    return columns | ({} if of_mix is None else {"source": of_mix[items].astype(np.int64)})


class PoseRecipe(Recipe):
    source_needs = Needs(
        {"image": kinds.Picture, "keypoints": kinds.Keypoints},
        ["poses"],
        "keypoints; use a source of type coco or yolo",
    )

    def __init__(self, options: Any, source: Source) -> None:
        self._source, self._is_bgr = source, options.channel_order == "bgr"
        self._poses: Poses = source.index_columns["poses"]
        self._picture = options.picture(options.size, is_sparse=True)  # by its padding

    def row_columns(self, rows: Array) -> dict[str, Any]:
        return id_columns(self._source, self.selection.items[rows])

    def warm_up(self) -> None:
        dot = View(Photo.of(np.zeros((1, 1, 3), np.uint8)))
        self._image(dot, Warp(np.eye(2, 3), (1, 1), (0, 0, 0)), (0, 0, 0))

    def _image(self, view: View, geometry: Warp, shift: Shift | None) -> dict[str, Any]:
        planes = geometry.picture(view)
        if shift:
            from batchwell_service.data.imaging.color import shift_hsv

            shift_hsv(planes, *shift)
        return {"image": planes if self._is_bgr else planes[::-1]}
