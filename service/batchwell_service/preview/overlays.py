"""What the pose recipes' previews share."""

from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array

_GREEN, _RED, _YELLOW = (0, 255, 0), (0, 0, 255), (0, 255, 255)
_MANY_JOINTS = 50


def as_bgr(planes: Array, meta: dict[str, Any]) -> Array:
    order = 1 if meta["options"]["channel_order"] == "bgr" else -1
    return np.ascontiguousarray(planes[::order].transpose(1, 2, 0))


def enlarged(cells: Array, image: Array, scale: tuple[float, float], offset: float = 0) -> Array:
    """At the image's size. Cell i lies at the pixel scale * i + offset; `scale` is x and y."""
    transform = np.array([[scale[0], 0, offset], [0, scale[1], offset]], np.float64)
    return cv2.warpAffine(cells, transform, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


def with_heat(image: Array, heat: Array) -> Array:
    colors = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_JET)
    return cv2.addWeighted(image, 0.55, colors, 0.45, 0)


def with_skeletons(image: Array, poses: Array, meta: dict[str, Any]) -> Array:
    """Left joints are green and right ones red, so that a wrong flip shows."""
    canvas, skeleton = image.copy(), meta["skeleton"]
    colors = dict.fromkeys(range(len(skeleton["joints"])), _YELLOW)
    for pair in skeleton["flip_pairs"]:
        left, right = sorted(pair, key=lambda joint: skeleton["joints"][joint].lower())
        colors |= {left: _GREEN, right: _RED}
    radius = 3 if len(colors) <= _MANY_JOINTS else 1
    for pose in poses:
        points = [
            tuple(point) for point in pose[:, :2].clip(-1e5, 1e5).round().astype(int).tolist()
        ]
        for start, end in skeleton["limbs"]:
            if pose[start, 2] and pose[end, 2]:
                cv2.line(canvas, points[start], points[end], (255, 255, 255), 1, cv2.LINE_AA)
        for joint in np.flatnonzero(pose[:, 2]):
            cv2.circle(canvas, points[joint], radius, colors[int(joint)], -1, cv2.LINE_AA)
    return canvas
