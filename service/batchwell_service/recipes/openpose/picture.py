"""Draws a pose sample's targets over its image."""

from typing import Any

import cv2
import numpy as np

from batchwell._wire.batch import Array


def pose_panels(batch: dict[str, Any], number: int, meta: dict[str, Any]) -> dict[str, Array]:
    image = np.ascontiguousarray(batch["image"][number].transpose(1, 2, 0))
    if meta["options"]["channel_order"] == "rgb":
        image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    stride = meta["options"]["stride"]

    def enlarged(cells: Array) -> Array:
        offset = (stride - 1) / 2
        transform = np.array([[stride, 0, offset], [0, stride, offset]], np.float64)
        return cv2.warpAffine(cells, transform, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)

    heat = enlarged(1 - batch["heatmaps"][number, -1])
    heat_colors = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_JET)
    weights = enlarged(batch["ignore_mask"][number])
    return {
        "keypoints": _with_skeletons(image, batch["keypoints"][number], meta),
        "heatmaps": cv2.addWeighted(image, 0.55, heat_colors, 0.45, 0),
        "pafs": cv2.addWeighted(image, 0.4, enlarged(_paf_colors(batch["pafs"][number])), 0.6, 0),
        "ignore_mask": _blend(image, (255, 0, 255), 0.7 * (1 - weights)),
    }


def _blend(image: Array, color: tuple[int, int, int], opacity: Array) -> Array:
    mixed: Array = image + opacity[..., None] * (np.array(color) - image)
    return mixed.astype(np.uint8)


def _paf_colors(pafs: Array) -> Array:
    """Hue shows the direction of each cell's strongest limb, brightness its length."""
    strongest = np.hypot(pafs[0::2], pafs[1::2]).argmax(axis=0)[None]
    x, y = (np.take_along_axis(pafs[axis::2], strongest, 0)[0] for axis in (0, 1))
    hue = np.degrees(np.arctan2(y, x)) % 360 / 2
    hsv = np.dstack([hue, np.full_like(hue, 255), np.minimum(np.hypot(x, y), 1) * 255])
    return cv2.cvtColor(hsv.astype(np.uint8), cv2.COLOR_HSV2BGR)


def _with_skeletons(image: Array, poses: Array, meta: dict[str, Any]) -> Array:
    """Left joints are green and right ones red, so that a wrong flip shows."""
    canvas, skeleton = image.copy(), meta["skeleton"]
    for pose in poses:
        points = [
            tuple(point) for point in pose[:, :2].clip(-1e5, 1e5).round().astype(int).tolist()
        ]
        for start, end in skeleton["limbs"]:
            if pose[start, 2] and pose[end, 2]:
                cv2.line(canvas, points[start], points[end], (255, 255, 255), 1, cv2.LINE_AA)
        for joint in np.flatnonzero(pose[:, 2]):
            name = skeleton["joints"][joint].lower()
            color = (
                (0, 255, 0) if "left" in name else (0, 0, 255) if "right" in name else (0, 255, 255)
            )
            cv2.circle(canvas, points[joint], 3, color, -1, cv2.LINE_AA)
    return canvas
