"""Turns a detector's predictions back into the photo's pixels, and into COCO results.

Arguments may be arrays or torch tensors. `meta` is `loader.meta`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwell import pose
from batchwell.pose import write_results
from batchwell.pose._arrays import as_array
from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput

__all__ = ["coco_results", "to_photo", "write_results"]

_CORNERS = [[0, 1], [2, 1], [0, 3], [2, 3]]


def to_photo(
    predictions: Sequence[Mapping[str, Any]], batch: Mapping[str, Any], meta: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """For each sample, the same dict with its `boxes`, `masks` and `keypoints` in the photo.

    Boxes are (N, 4) and keypoints (N, K, 3). Masks are (N, H, W) or (N, 1, H, W) at the batch's
    size, and come back as booleans, true from 0.5 on.
    """
    _check(predictions, batch, meta)
    return [_in_photo(each, batch, at, meta) for at, each in enumerate(predictions)]


def coco_results(
    predictions: Sequence[Mapping[str, Any]],
    batch: Mapping[str, Any],
    meta: Mapping[str, Any],
    first_label: int = 0,
) -> list[dict[str, Any]]:
    """An entry for each object of each valid sample.

    A prediction has `boxes`, `labels` and `scores`, and may have `masks` and `keypoints`, all in
    the batch's pixels. `first_label` is 1 for a model that keeps 0 for the background.
    """
    _check(predictions, batch, meta)
    image_ids = batch["image_key"] if "image_key" in batch else as_array(batch["image_id"]).tolist()
    category_ids, results = meta["category_ids"], []
    if all(each is None for each in category_ids):
        raise InvalidInput("the mix's sources disagree on their category ids; evaluate each alone")
    for at in np.flatnonzero(as_array(batch["valid"])).tolist():
        found = _in_photo(predictions[at], batch, at, meta)
        boxes = found["boxes"].astype(np.float64)
        boxes[:, 2:] -= boxes[:, :2]
        labels, scores = (_field(found, key, len(boxes)).tolist() for key in ("labels", "scores"))
        for number, label in enumerate(labels):
            if not 0 <= label - first_label < len(category_ids):
                raise InvalidInput(
                    f"a prediction has the label {label}, but there are {len(category_ids)} "
                    f"classes from first_label={first_label}; pass the first class's label as that"
                )
            result = {
                "image_id": image_ids[at],
                "category_id": category_ids[int(label) - first_label],
                "bbox": boxes[number].round(3).tolist(),
                "score": float(scores[number]),
            }
            if "masks" in found:
                result["segmentation"] = _run_lengths(found["masks"][number])
            if "keypoints" in found:
                points = found["keypoints"][number].astype(np.float64)
                result["keypoints"] = points.round(3).ravel().tolist()
            if result["category_id"] is not None:  # one of `classes` that this file lacks
                results.append(result)
    return results


def _check(predictions: Any, batch: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
    if meta["recipe"] != "detection":
        raise InvalidInput("batchwell.detection needs a pipeline of the detection recipe")
    if meta["options"]["augment"] and meta["options"]["mosaic"]:
        raise InvalidInput(
            "a mosaic shows four photos, so predictions cannot go back to one; open the loader "
            "with options={'augment': False}"
        )
    if isinstance(predictions, Mapping) or len(predictions) != len(batch["transform"]):
        raise InvalidInput(f"give a list of {len(batch['transform'])} dicts, one for each sample")


def _field(prediction: Mapping[str, Any], key: str, count: int) -> Array:
    if key not in prediction or (values := as_array(prediction[key])).shape[:1] != (count,):
        raise InvalidInput(f"a prediction with {count} boxes needs as many {key!r}")
    return values


def _in_photo(
    prediction: Mapping[str, Any], batch: Mapping[str, Any], at: int, meta: Mapping[str, Any]
) -> dict[str, Any]:
    matrix = as_array(batch["transform"][at]).astype(np.float64)
    height, width = as_array(batch["original_size"][at]).tolist()
    boxes = as_array(prediction.get("boxes"))
    if boxes.shape[1:] != (4,) and boxes.shape != (0,):
        raise InvalidInput(f"'boxes' has the shape {boxes.shape}; give (N, 4): x1, y1, x2, y2")
    # The matrix maps pixels' centres, and boxes count from their edges.
    corners = boxes.reshape(-1, 4)[:, _CORNERS] - 0.5 - matrix[:, 2]
    corners = (corners @ np.linalg.inv(matrix[:, :2]).T + 0.5).clip(0, (width, height))
    found = dict(prediction)
    found["boxes"] = np.hstack([corners.min(axis=1), corners.max(axis=1)]).astype(np.float32)
    if "masks" in found:
        size, shape = tuple(meta["options"]["size"]), tuple(np.shape(found["masks"]))
        if shape[:1] != (len(boxes),) or (len(boxes) and shape[1:] not in (size, (1, *size))):
            raise InvalidInput(f"'masks' has the shape {shape}; give {(len(boxes), *size)}")
        masks = np.zeros((len(boxes), height, width), bool)
        for mask, into in zip(found["masks"], masks, strict=True):
            _draw_in_photo(as_array(mask).reshape(size), matrix, into)
        found["masks"] = masks
    if "keypoints" in found and len(points := _field(found, "keypoints", len(boxes))):
        if "skeleton" not in meta:
            raise InvalidInput("predictions have keypoints, so give the recipe keypoints: true")
        found["keypoints"] = pose.to_photo(points, matrix[None].repeat(len(points), 0), meta)
    return found


def _draw_in_photo(mask: Array, matrix: Array, into: Array) -> None:
    """Bilinear, and only near the object, since most are small."""
    ys, xs = (np.flatnonzero((mask >= 0.5).any(axis=axis)) for axis in (1, 0))
    if not len(xs):
        return
    box = np.array([xs[0] - 1, ys[0] - 1, xs[-1] + 1, ys[-1] + 1])
    reach = (box[_CORNERS] - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T
    left, top = np.floor(reach.min(axis=0)).clip(0, into.shape[::-1]).astype(int)
    right, bottom = np.ceil(reach.max(axis=0) + 1).clip(0, into.shape[::-1]).astype(int)
    rows, columns = np.arange(top, bottom)[:, None], np.arange(left, right)[None]
    x, y = ((a * columns if a else 0) + (b * rows if b else 0) + c for a, b, c in matrix)
    into[top:bottom, left:right] = _sampled(mask, x, y) >= 0.5


def _sampled(mask: Array, x: Array, y: Array) -> Array:
    def neighbours(places: Array, side: int) -> list[tuple[Array, Array]]:
        is_inside, places = (places >= -0.5) & (places <= side - 0.5), places.clip(0, side - 1)
        first = places.astype(np.intp)
        share = (places - first).astype(np.float32)
        second = np.minimum(first + 1, side - 1)
        return [(first, (1 - share) * is_inside), (second, share * is_inside)]

    rows, columns = neighbours(y, mask.shape[0]), neighbours(x, mask.shape[1])
    values: Any = sum(mask[row, column] * (a * b) for row, a in rows for column, b in columns)
    return np.asarray(values)


def _run_lengths(mask: Array) -> dict[str, Any]:
    """COCO's compressed form: runs down the columns, in five bits a character, lowest first.

    From the fourth on, a run is written as its difference from the one before last.
    """
    flat = mask.ravel("F")
    lengths = np.diff(np.flatnonzero(np.diff(flat, prepend=False)), prepend=0, append=flat.size)
    lengths[3:] -= lengths[1:-2].copy()
    text = bytearray()
    for rest in lengths.tolist():
        has_more = True
        while has_more:
            rest, bits = divmod(rest, 32)
            has_more = rest != (-1 if bits & 16 else 0)
            text.append(48 + bits + 32 * has_more)
    return {"size": list(mask.shape), "counts": text.decode()}
