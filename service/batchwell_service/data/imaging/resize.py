"""Resizes and crops in one pass, with the filters and the rounding of Pillow and torchvision."""

from typing import Literal, NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.imaging.picture import Opened, Pair
from batchwell_service.data.imaging.warp import planes

Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]

_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


class Window(NamedTuple):
    """The part of size `size` at `corner` of a picture that was resized to `resized`."""

    resized: Pair
    corner: Pair
    size: Pair


def covering(size: Pair, target: Pair) -> Pair:
    """The least size in the proportions of `size` that covers `target`."""
    short = min(size)
    side = max(-(-wanted * short // has) for has, wanted in zip(size, target, strict=True))
    return size[0] * side // short, size[1] * side // short


def centred(resized: Pair, size: Pair) -> Pair:
    return round((resized[0] - size[0]) / 2), round((resized[1] - size[1]) / 2)


def cut(photo: Opened, window: Window, interpolation: Interpolation) -> Array:
    """The window as (3, H, W) planes. The rest of the resized picture is never computed."""
    picture = photo.picture
    if window.resized == picture.shape:
        return planes(picture.cropped(window.corner, window.size).whole())
    if interpolation == "nearest":
        rows, columns = (_nearest(picture.shape[axis], window, axis) for axis in (0, 1))
        return planes(picture.whole().take(rows, 0).take(columns, 1))
    from batchwell_service.data.imaging.resampling import Axis, resample

    down, across = (
        Axis(side / photo.reduction / resized, start, count)
        for side, resized, start, count in zip(photo.size, *window, strict=True)
    )
    return resample(picture, down, across, _RADII[interpolation])


def _nearest(side: int, window: Window, axis: int) -> Array:
    """In float32 and without a half-pixel shift, as torch picks them."""
    places = np.arange(window.size[axis]) + window.corner[axis]
    step = np.float32(side) / np.float32(window.resized[axis])
    picked: Array = np.minimum((places.astype(np.float32) * step).astype(np.intp), side - 1)
    return picked
