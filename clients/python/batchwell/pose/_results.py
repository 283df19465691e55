"""From decoded keypoints to the photo, and on to a COCO results file."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from batchwell.pose._arrays import as_array
from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput

_MIN_JOINT_SCORE = 0.2  # joints below it do not count towards a top-down person's score

_Scored = Iterator[tuple[int, Array, float]]  # a sample's number, (K, 3) and a score


def to_photo(keypoints: Any, transform: Any, meta: Mapping[str, Any]) -> Array:
    """Maps (B, K, 2 or 3) or (B, P, K, 2 or 3) keypoints back through the batch's `transform`.

    Where a sample was flipped, left and right joints change places again. Among (B, P, K, 3), a
    joint whose score is 0 stays (0, 0, 0).
    """
    given, matrices = as_array(keypoints).astype(np.float64), as_array(transform)
    if given.ndim not in (3, 4) or given.shape[-1] < 2 or matrices.shape != (len(given), 2, 3):
        raise InvalidInput(
            f"keypoints has the shape {given.shape} and transform {matrices.shape}; "
            "give (B, K, 2 or 3) or (B, P, K, 2 or 3), and (B, 2, 3)"
        )
    mapped = given if given.ndim == 4 else given[:, None]
    if given.ndim == 4:
        _require_joints(given, meta)
    linear = matrices[:, None, :, :2].astype(np.float64)
    moved = mapped[..., :2] - matrices[:, None, None, :, 2]
    mapped[..., :2] = moved @ np.linalg.inv(linear).swapaxes(2, 3)
    mirror, is_flipped = np.arange(mapped.shape[2]), np.linalg.det(linear[:, 0]) < 0
    for a, b in meta["skeleton"]["flip_pairs"]:
        mirror[a], mirror[b] = b, a
    mapped[is_flipped] = mapped[is_flipped][:, :, mirror]
    if given.ndim == 4 and given.shape[3] > 2:
        mapped[mapped[..., 2] == 0] = 0
    return mapped.reshape(given.shape).astype(np.float32)


def coco_results(
    keypoints: Any,
    batch: Mapping[str, Any],
    meta: Mapping[str, Any] | None = None,
    *,
    category_id: int | str | None = None,
) -> list[dict[str, Any]]:
    """An entry for each person of each valid sample, from keypoints in the photo.

    `openpose` needs `meta`, by which the joints get the source's order again and an added neck
    is left out. `category_id` takes the place of the source's.
    """
    poses, rows = as_array(keypoints).astype(np.float64), len(batch["valid"])
    # `image_key` has the file's own ids, where they are no whole numbers.
    image_ids = batch["image_key"] if "image_key" in batch else as_array(batch["image_id"]).tolist()
    if meta and meta["recipe"] == "openpose":
        categories = [_only_category(meta) if category_id is None else category_id] * rows
        scored = _bottom_up(poses, rows, meta)
    elif "box_score" in batch:
        own = as_array(batch["category_id"]).tolist()
        categories = own if category_id is None else [category_id] * rows
        scored = _top_down(poses, as_array(batch["box_score"]).tolist())
    else:
        raise InvalidInput(
            "the batch has no 'box_score'; for openpose, call coco_results(keypoints, batch, "
            "loader.meta)"
        )
    is_valid = as_array(batch["valid"])
    return [
        {
            "image_id": image_ids[number],
            "category_id": categories[number],
            "keypoints": pose.round(4).ravel().tolist(),
            "score": score,
        }
        for number, pose, score in scored
        if is_valid[number]
    ]


def write_results(results: Iterable[Mapping[str, Any]], path: "str | os.PathLike[str]") -> None:
    """Writes the file that pycocotools' `loadRes` reads."""
    with open(path, "w", encoding="utf-8") as file:
        json.dump(list(results), file)


def _top_down(poses: Array, box_scores: list[float]) -> _Scored:
    if poses.ndim != 3 or poses.shape[2] != 3 or len(poses) != len(box_scores):
        raise InvalidInput(f"keypoints has the shape {poses.shape}; give ({len(box_scores)}, K, 3)")
    for number, (pose, box_score) in enumerate(zip(poses, box_scores, strict=True)):
        sure = pose[pose[:, 2] > _MIN_JOINT_SCORE, 2]
        if not len(sure):  # SimCC's normalised peaks are all lower
            sure = pose[pose[:, 2] > 0, 2]
        yield number, pose, box_score * float(sure.mean()) if len(sure) else 0.0


def _bottom_up(poses: Array, rows: int, meta: Mapping[str, Any]) -> _Scored:
    """Joints that were not found count as 0, which ranks stray pieces under whole people."""
    if poses.ndim != 4 or poses.shape[3] != 3 or len(poses) != rows:
        raise InvalidInput(f"keypoints has the shape {poses.shape}; give ({rows}, P, K, 3)")
    _require_joints(poses, meta)
    for number, people in enumerate(poses[:, :, meta["source_joints"]]):
        for pose in people[(people[..., 2] > 0).any(axis=1)]:
            yield number, pose, float(pose[:, 2].mean())


def _require_joints(poses: Array, meta: Mapping[str, Any]) -> None:
    if poses.shape[2] != (joints := len(meta["skeleton"]["joints"])):
        raise InvalidInput(
            f"keypoints has {poses.shape[2]} joints; give the {joints} of meta['skeleton']"
        )


def _only_category(meta: Mapping[str, Any]) -> Any:
    if len(ids := meta["category_ids"]) > 1:
        raise InvalidInput(
            f"the source has the categories {ids}, which heatmaps do not tell apart; "
            "pass category_id, or give the source a 'category'"
        )
    return ids[0]
