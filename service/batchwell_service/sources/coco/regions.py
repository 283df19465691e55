"""Rasterises annotations' segmentations, with pycocotools so that pixels agree with COCO's."""

import warnings
from collections.abc import Iterable
from typing import Any

import cv2
import msgspec
import numpy as np
from pycocotools import mask as rle

from batchwell._errors import BadSample
from batchwell._wire.batch import Array


def rasterize(outlines: Iterable[tuple[str, Array]], shape: tuple[int, int]) -> Array:
    """The union of (segmentation as JSON, box) pairs. The box serves if there is no outline."""
    try:
        runs = [
            run
            for segmentation, box in outlines
            for run in _runs(msgspec.json.decode(segmentation), box, shape)
        ]
    except (ValueError, TypeError, LookupError, OverflowError, msgspec.DecodeError) as error:
        raise BadSample(f"an annotation's segmentation is malformed: {error}") from None
    if not runs:
        return np.zeros(shape, np.uint8)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        by_column: Array = rle.decode(rle.merge(runs))
    return cv2.transpose(by_column.T)


def _runs(segmentation: Any, box: Array, shape: tuple[int, int]) -> list[Any]:
    if isinstance(segmentation, dict):
        if tuple(segmentation["size"]) != shape:
            raise ValueError(f"its size is {segmentation['size']}, the photo's {list(shape)}")
        if isinstance(segmentation["counts"], str):
            return [segmentation]
        if sum(segmentation["counts"]) != shape[0] * shape[1]:
            raise ValueError("its runs do not add up to its size")
        return [rle.frPyObjects(segmentation, *shape)]
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    polygons = [polygon for polygon in segmentation or () if len(polygon) >= 6]
    if not polygons:
        x, y, width, height = box.tolist()
        polygons = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    # pycocotools allocates memory by an outline's length.
    if any(max(max(polygon), -min(polygon)) > 100 * max(shape) for polygon in polygons):
        raise ValueError("it lies far outside the photo")
    return list(rle.frPyObjects(polygons, *shape))
