"""Rasterises annotations' segmentations, with pycocotools so that pixels agree with COCO's."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as rle

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample


class _Runs(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


_DECODER = msgspec.json.Decoder(list[list[float] | float] | dict[str, Any] | None, strict=False)


def rasterize(outlines: Iterable[tuple[str, Array]], shape: tuple[int, int]) -> Array:
    """The union of (segmentation as JSON, box) pairs. The box serves if there is no outline."""
    from batchwell_service.data.poses.runs import paint_runs

    mask = np.zeros(shape, np.uint8)
    try:
        for segmentation, box in outlines:
            for counts in _counts(_DECODER.decode(segmentation), box, shape):
                if not paint_runs(np.frombuffer(counts, np.uint8), mask):
                    raise ValueError("its runs do not add up to its size")
    except (ValueError, TypeError, LookupError, OverflowError, msgspec.DecodeError) as error:
        raise BadSample(f"an annotation's segmentation is malformed: {error}") from None
    return mask


def _counts(segmentation: Any, box: Array, shape: tuple[int, int]) -> list[bytes]:
    if segmentation and isinstance(segmentation, dict):
        runs = msgspec.convert(segmentation, _Runs, strict=False)
        if runs.size != shape:
            raise ValueError(f"its size is {list(runs.size)}, the photo's {list(shape)}")
        if isinstance(runs.counts, str):
            return [runs.counts.encode()]
        return [rle.frPyObjects({"size": shape, "counts": runs.counts}, *shape)["counts"]]
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    polygons = [polygon for polygon in segmentation or () if len(polygon) >= 6]
    if not polygons:
        x, y, width, height = box.tolist()
        polygons = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    # pycocotools allocates memory by an outline's length.
    if any(max(max(polygon), -min(polygon)) > 100 * max(shape) for polygon in polygons):
        raise ValueError("it lies far outside the photo")
    return [each["counts"] for each in rle.frPyObjects(polygons, *shape)]
