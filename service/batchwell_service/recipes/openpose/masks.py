"""The ignore mask: where people are whose joints are not labelled, so that no loss is taken."""

import itertools

import cv2
import numpy as np

from batchwell._wire.batch import Array
from batchwell_service.recipes.openpose.options import OpenPoseOptions
from batchwell_service.sources.pose import PoseSource


def ignored_pixels(
    source: PoseSource, item: int, is_counted: Array, shape: tuple[int, int]
) -> Array | None:
    """People who don't count, and each crowd less what the annotations before it cover."""
    if source.has_ignore_masks:
        return source.ignore_mask(item, shape)
    first, end = source.people.starts[item : item + 2].tolist()
    uncounted = [each for each in range(first, end) if not is_counted[each]]
    if not uncounted:
        return None
    is_crowd = source.people.is_crowd
    ignored = source.region([each for each in uncounted if not is_crowd[each]], shape)
    for crowd in (each for each in uncounted if is_crowd[each]):
        ignored |= source.region([crowd], shape) > source.region(range(first, crowd), shape)
    return ignored


def loss_weights(ignored: Array | None, transform: Array, options: OpenPoseOptions) -> Array:
    """1 = train, for each cell. The mask is warped, dilated, and shrunk bilinearly."""
    weights, stride = np.ones(options.grid, np.float32), options.stride
    if ignored is None or not (cells := _cells_reached(ignored, transform, options)):
        return weights
    rows, columns = cells
    # Only these cells are warped. They include the dilation's reach, so nothing is cut off.
    shifted = transform - [[0, 0, columns.start * stride], [0, 0, rows.start * stride]]
    height, width = (
        min((span.stop + 1) * stride, side) - span.start * stride
        for span, side in zip(cells, options.size, strict=True)
    )
    warped = cv2.warpAffine(ignored * np.uint8(255), shifted, (width, height))
    if options.mask_dilation > 1:
        warped = cv2.dilate(warped, np.ones((options.mask_dilation,) * 2, np.uint8))
    # Shrinking by the stride reads just the one or two pixels nearest each cell's centre.
    reached = weights[rows, columns]
    for y, x in itertools.product(((stride - 1) // 2, stride // 2), repeat=2):
        pixels = warped[y::stride, x::stride][: reached.shape[0], : reached.shape[1]]
        reached -= (pixels > 0) * np.float32(0.25)
    return weights


def _cells_reached(
    ignored: Array, transform: Array, options: OpenPoseOptions
) -> tuple[slice, slice] | None:
    x, y, width, height = cv2.boundingRect(ignored)
    if not width:
        return None
    corners = list(itertools.product((x - 1, x + width), (y - 1, y + height)))
    spans, reach = [], options.mask_dilation / 2 + 1
    for (a, b, shift), cells in zip(transform[::-1].tolist(), options.grid, strict=True):
        along = [a * across + b * down + shift for across, down in corners]
        first, last = (min(along) - reach) // options.stride, (max(along) + reach) // options.stride
        spans.append(slice(int(max(first, 0)), int(min(last + 1, cells))))
    rows, columns = spans
    return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None
