"""The ignore mask: where people are whose joints are not labelled, so that no loss is taken."""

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
    first, end = source.people.starts[item : item + 2]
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
    rows, columns = options.grid
    if ignored is None:
        return np.ones((rows, columns), np.float32)
    warped = cv2.warpAffine(ignored * np.uint8(255), transform, options.size[::-1])
    if options.mask_dilation > 1:
        warped = cv2.dilate(warped, np.ones((options.mask_dilation,) * 2, np.uint8))
    # Shrinking by the stride reads just the one or two pixels nearest each cell's centre.
    stride = options.stride
    near = ((stride - 1) // 2, stride // 2)
    hits = sum(
        (warped[y::stride, x::stride][:rows, :columns] > 0).view(np.uint8)
        for y in near
        for x in near
    )
    return 1 - np.asarray(hits, np.float32) / 4
