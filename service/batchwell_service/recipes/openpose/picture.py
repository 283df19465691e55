"""Draws a bottom-up sample's targets over its image."""

from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.preview.overlays import as_bgr, enlarged, with_heat, with_skeletons


def pose_panels(batch: dict[str, Any], number: int, meta: dict[str, Any]) -> dict[str, Array]:
    image, stride = as_bgr(batch["image"][number], meta), meta["options"]["stride"]

    def in_pixels(cells: Array) -> Array:
        return enlarged(cells, image, (stride, stride), (stride - 1) / 2)

    weights = in_pixels(batch["ignore_mask"][number])
    return {
        "keypoints": with_skeletons(image, batch["keypoints"][number], meta),
        "heatmaps": with_heat(image, in_pixels(1 - batch["heatmaps"][number, -1])),
        "pafs": cv2.addWeighted(image, 0.4, in_pixels(_paf_colors(batch["pafs"][number])), 0.6, 0),
        "ignore_mask": _blend(image, (255, 0, 255), 0.7 * (1 - weights)),
    }


def _blend(image: Array, color: tuple[int, int, int], opacity: Array) -> Array:
    mixed: Array = image + opacity[..., None] * (np.array(color) - image)
    return mixed.astype(np.uint8)


def _paf_colors(pafs: Array) -> Array:
    """Hue shows the direction of each cell's strongest limb, brightness its length."""
    if not len(pafs):
        return np.zeros((*pafs.shape[1:], 3), np.uint8)
    strongest = np.hypot(pafs[0::2], pafs[1::2]).argmax(axis=0)[None]
    x, y = (np.take_along_axis(pafs[axis::2], strongest, 0)[0] for axis in (0, 1))
    hue = np.degrees(np.arctan2(y, x)) % 360 / 2
    hsv = np.dstack([hue, np.full_like(hue, 255), np.minimum(np.hypot(x, y), 1) * 255])
    return cv2.cvtColor(hsv.astype(np.uint8), cv2.COLOR_HSV2BGR)
