"""Rasterises annotations' segmentations, with pycocotools so that pixels agree with COCO's."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cv2
import msgspec
import numpy as np
from pycocotools import mask as rle

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample
from batchwell_service.data.imaging import warp
from batchwell_service.data.imaging.picture import Pair


class _Runs(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


_DECODER = msgspec.json.Decoder(list[list[float] | float] | dict[str, Any] | None, strict=False)


class Outline(NamedTuple):
    segmentation: str  # COCO's, as JSON
    box: Array  # x, y, width and height, which serve if there is no segmentation

    def drawn(self, photo: Pair, matrix: Array, size: Pair) -> Array:
        """A uint8 mask of `size`. Polygons are moved first, so their edges stay sharp."""
        with _as_bad_sample():
            parsed = _parsed(self, photo)
            if isinstance(parsed, bytes):
                return moved_mask(_painted([parsed], photo), matrix, size)
            corners = (np.reshape(each[: len(each) // 2 * 2], (-1, 2)) for each in parsed)
            moved = [(warp.apply(matrix, each - 0.5) + 0.5).ravel().tolist() for each in corners]
            return _painted(_counts(moved, size), size)

    def extent(self, photo: Pair) -> Array:
        """x, y, width and height of its segmentation."""
        with _as_bad_sample():
            parsed = _parsed(self, photo)
            if isinstance(parsed, bytes):
                return np.array(cv2.boundingRect(_painted([parsed], photo)))
            xs, ys = ([value for each in parsed for value in each[axis::2]] for axis in (0, 1))
            return np.array([min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)])


def moved_mask(mask: Array, matrix: Array, size: Pair) -> Array:
    """Of 0 and 1. Filtered and rounded, it has smoother edges than the nearest pixels give."""
    return cv2.warpAffine(mask, matrix, size[::-1], flags=cv2.INTER_LINEAR)


def rasterize(outlines: Iterable[tuple[str, Array]], shape: Pair) -> Array:
    """The union of (segmentation as JSON, box) pairs."""
    with _as_bad_sample():
        parsed = (_parsed(Outline(*each), shape) for each in outlines)
        return _painted((counts for each in parsed for counts in _counts(each, shape)), shape)


@contextlib.contextmanager
def _as_bad_sample() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, msgspec.DecodeError) as error:
        raise BadSample(f"an annotation's segmentation is malformed: {error}") from None


def _painted(all_counts: Iterable[bytes], shape: Pair) -> Array:
    from batchwell_service.data.poses.runs import paint_runs

    mask = np.zeros(shape, np.uint8)
    for counts in all_counts:
        if not paint_runs(np.frombuffer(counts, np.uint8), mask):
            raise ValueError("its runs do not add up to its size")
    return mask


def _counts(parsed: bytes | list[list[float]], shape: Pair) -> list[bytes]:
    if isinstance(parsed, bytes):
        return [parsed]
    return [each["counts"] for each in rle.frPyObjects(parsed, *shape)]


def _parsed(outline: Outline, shape: Pair) -> bytes | list[list[float]]:
    """Compressed runs, or polygons."""
    segmentation: Any = _DECODER.decode(outline.segmentation)
    if segmentation and isinstance(segmentation, dict):
        runs = msgspec.convert(segmentation, _Runs, strict=False)
        if runs.size != shape:
            raise ValueError(f"its size is {list(runs.size)}, the photo's {list(shape)}")
        if isinstance(runs.counts, str):
            return runs.counts.encode()
        return bytes(rle.frPyObjects({"size": shape, "counts": runs.counts}, *shape)["counts"])
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    polygons = [polygon for polygon in segmentation or () if len(polygon) >= 6]
    if not polygons:
        x, y, width, height = outline.box.tolist()
        polygons = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    # pycocotools allocates memory by an outline's length.
    if any(max(max(polygon), -min(polygon)) > 100 * max(shape) for polygon in polygons):
        raise ValueError("it lies far outside the photo")
    return polygons
