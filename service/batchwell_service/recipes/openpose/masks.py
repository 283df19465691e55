"""The ignore mask: where people are whose joints are not labelled, so that no loss is taken."""

import itertools
from typing import NamedTuple

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.items import Item
from batchwell_service.data.poses.people import Poses
from batchwell_service.recipes.openpose.options import OpenPoseOptions


class Region(NamedTuple):
    mask: Array  # uint8, 255 = ignore; just large enough
    corner: tuple[int, int]  # its top and left in the photo


def ignored_region(
    poses: Poses, item: Item, people: range, is_counted: Array, shape: tuple[int, int]
) -> Region | None:
    """`people` are the item's annotations."""
    read_mask, (_, _, cache, number) = item.get("ignore_mask"), item["image"]
    if is_counted[people.start : people.stop].all() and not read_mask:
        return None
    if entry := cache.peek(number, "ignored"):
        return Region(entry.array[0], entry.size) if entry.array.size else None
    ignored = read_mask(shape) if read_mask else _ignored_pixels(poses, people, is_counted, shape)
    left, top, width, height = cv2.boundingRect(ignored)
    mask = ignored[top : top + height, left : left + width] * np.uint8(255)
    if cache.admits(mask.size):
        cache.keep(number, "ignored", mask[None], (top, left))
    return Region(mask, (top, left)) if mask.size else None


def _ignored_pixels(
    poses: Poses, people: range, is_counted: Array, shape: tuple[int, int]
) -> Array:
    """People who don't count, and each crowd less what the annotations before it cover."""
    uncounted, is_crowd = [each for each in people if not is_counted[each]], poses.people.is_crowd
    ignored = poses.region([each for each in uncounted if not is_crowd[each]], shape)
    for crowd in (each for each in uncounted if is_crowd[each]):
        ignored |= poses.region([crowd], shape) > poses.region(range(people.start, crowd), shape)
    return ignored


def loss_weights(ignored: Region | None, transform: Array, options: OpenPoseOptions) -> Array:
    """1 = train, for each cell. The mask is warped, dilated, and shrunk bilinearly."""
    weights, stride = np.ones(options.grid, np.float32), options.stride
    if ignored is None:
        return weights
    mask, (top, left) = ignored
    moved = [(a, b, shift + a * left + b * top) for a, b, shift in transform.tolist()]
    if not (cells := _cells_reached(mask.shape, moved, options)):
        return weights
    rows, columns = cells
    # Only these cells are warped. They include the dilation's reach, so nothing is cut off.
    shifted = [
        (a, b, c - span.start * stride) for (a, b, c), span in zip(moved, cells[::-1], strict=True)
    ]
    height, width = (
        min((span.stop + 1) * stride, side) - span.start * stride
        for span, side in zip(cells, options.size, strict=True)
    )
    warped = cv2.warpAffine(mask, np.array(shifted), (width, height))
    if options.mask_dilation > 1:
        warped = cv2.dilate(warped, np.ones((options.mask_dilation,) * 2, np.uint8))
    # Shrinking by the stride reads just the one or two pixels nearest each cell's centre.
    reached = weights[rows, columns]
    for y, x in itertools.product(((stride - 1) // 2, stride // 2), repeat=2):
        pixels = warped[y::stride, x::stride][: reached.shape[0], : reached.shape[1]]
        reached -= (pixels > 0) * np.float32(0.25)
    return weights


def _cells_reached(
    shape: tuple[int, ...], transform: list[tuple[float, float, float]], options: OpenPoseOptions
) -> tuple[slice, slice] | None:
    corners = list(itertools.product((-1, shape[1]), (-1, shape[0])))
    spans, reach = [], options.mask_dilation / 2 + 1
    for (a, b, shift), cells in zip(transform[::-1], options.grid, strict=True):
        along = [a * across + b * down + shift for across, down in corners]
        first, last = (min(along) - reach) // options.stride, (max(along) + reach) // options.stride
        spans.append(slice(int(max(first, 0)), int(min(last + 1, cells))))
    rows, columns = spans
    return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None
