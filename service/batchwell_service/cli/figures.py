"""Draws a small COCO-format set of stick figures, for the demo, tests and benchmarks."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.poses.joint_names import COCO_JOINTS

_BONES = [(5, 6), (11, 12), (5, 11), (6, 12)] + [(j, j + 2) for j in (5, 6, 7, 8, 11, 12, 13, 14)]
_PIPELINES = """\
pipelines:
  pose:
    source: {type: coco, annotations: annotations/person_keypoints.json, images: images}
    recipe: {type: openpose}
"""


def write_figure_set(folder: Path, photos: int = 128, seed: int = 0) -> Path:
    """Returns the pipelines file. Some photos have an unlabelled figure or a crowd to ignore."""
    rng = np.random.default_rng(seed)
    for name in ("images", "annotations"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, photos + 1):
        height, width = (480, 640) if rng.random() < 0.75 else (640, 427)
        canvas = _backdrop(rng, height, width)
        found = [_figure(canvas, rng, rng.uniform(170, 380)) for _ in range(rng.integers(1, 4))]
        if image_id % 3 == 0:
            found.append(_figure(canvas, rng, rng.uniform(70, 110)) | _unlabelled())
        if image_id % 8 == 0:
            found.append(_crowd(canvas, rng))
        for fields in found:
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": 1}
            annotations.append(ids | fields)
        name = f"{image_id:012d}.jpg"
        (folder / "images" / name).write_bytes(cv2.imencode(".jpg", canvas)[1].tobytes())
        images.append({"id": image_id, "file_name": name, "height": height, "width": width})
    skeleton = [[start + 1, end + 1] for start, end in _BONES]
    person = {"id": 1, "name": "person", "keypoints": COCO_JOINTS, "skeleton": skeleton}
    content = {"images": images, "annotations": annotations, "categories": [person]}
    (folder / "annotations/person_keypoints.json").write_text(json.dumps(content))
    (folder / "pipelines.yaml").write_text(_PIPELINES)
    return folder / "pipelines.yaml"


def _backdrop(rng: np.random.Generator, height: int, width: int) -> Array:
    """Soft colours with grain, so that the JPEG costs about what a photo does."""
    colors = rng.integers(70, 200, (4, 5, 3), dtype=np.uint8)
    smooth = cv2.resize(colors, (width, height), interpolation=cv2.INTER_CUBIC)
    grain = rng.integers(0, 14, (height, width), dtype=np.uint8)
    return cv2.add(smooth, cv2.cvtColor(grain, cv2.COLOR_GRAY2BGR))


def _pose(rng: np.random.Generator) -> Array:
    """A figure about 1 tall that faces the camera, so its left is the picture's right."""
    points = np.zeros((17, 2))
    points[0] = (0, -0.42)
    for side, sign in ((0, 1), (1, -1)):
        for joint, x, y in ((1, 0.025, -0.45), (3, 0.06, -0.44), (5, 0.11, -0.3), (11, 0.07, 0.03)):
            points[joint + side] = (sign * x, y)
        for first, length, spread in ((7, 0.16, 2.2), (13, 0.23, 0.6)):
            angle = rng.uniform(0, spread)
            for joint in (first + side, first + side + 2):
                reach = (sign * length * math.sin(angle), length * math.cos(angle))
                points[joint] = points[joint - 2] + reach
                angle += rng.uniform(-0.6, 0.6)
    return points


def _figure(canvas: Array, rng: np.random.Generator, height: float) -> dict[str, Any]:
    limits = np.array(canvas.shape[1::-1])
    points = _pose(rng) * height
    points += rng.uniform(-points.min(axis=0) + 8, limits - points.max(axis=0) - 8)
    pixels = [tuple(point) for point in points.round().astype(int).tolist()]
    color, thickness = rng.integers(0, 90, 3).tolist(), max(2, round(height / 22))
    for start, end in _BONES:
        cv2.line(canvas, pixels[start], pixels[end], color, thickness, cv2.LINE_AA)
    head = points[:5].mean(axis=0).round().astype(int).tolist()
    cv2.circle(canvas, head, round(height * 0.075), (170, 200, 240), -1, cv2.LINE_AA)
    for pixel in pixels[:5]:
        cv2.circle(canvas, pixel, max(1, thickness // 5), color, -1, cv2.LINE_AA)
    hull = cv2.convexHull(points.astype(np.float32))
    return {
        "keypoints": np.column_stack([points.round(2), np.full(17, 2)]).ravel().tolist(),
        "num_keypoints": 17,
        "segmentation": [hull.ravel().astype(float).round(2).tolist()],
        "area": round(cv2.contourArea(hull), 2),
        "bbox": list(cv2.boundingRect(hull)),
        "iscrowd": 0,
    }


def _unlabelled() -> dict[str, Any]:
    return {"keypoints": [0] * 51, "num_keypoints": 0}


def _crowd(canvas: Array, rng: np.random.Generator) -> dict[str, Any]:
    height, width = canvas.shape[:2]
    x, y = int(rng.integers(0, width - 200)), int(rng.integers(0, height - 110))
    for _ in range(9):
        _figure(canvas[y : y + 110, x : x + 200], rng, 60)
    # COCO's runs go down the columns, and begin with the background.
    runs = [x * height + y, *[110, height - 110] * 200]
    runs[-1] = height * width - sum(runs[:-1])
    return _unlabelled() | {
        "segmentation": {"size": [height, width], "counts": runs},
        "area": 200 * 110,
        "bbox": [x, y, 200, 110],
        "iscrowd": 1,
    }


if __name__ == "__main__":
    write_figure_set(Path(sys.argv[1]))
