"""Resizes and crops in one pass, with the filters and the rounding of Pillow and torchvision."""

import functools
from typing import Literal, NamedTuple

import numpy as np
from cykooz_resizer import (
    CropBox,
    FilterType,
    ImageData,
    PixelType,
    ResizeAlg,
    ResizeOptions,
    Resizer,
)

from batchwell._wire.batch import Array

Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]
Pair = tuple[int, int]  # height and width, or top and left

_FILTERS = {
    "bilinear": FilterType.bilinear,
    "bicubic": FilterType.catmull_rom,
    "lanczos": FilterType.lanczos3,
}
_resizer = functools.cache(Resizer)


class Photo(NamedTuple):
    pixels: Array  # (H, W, 3)
    size: Pair  # the file's
    reduction: int = 1  # how many of the file's pixels lie along the side of one of these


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


def cut(photo: Photo, window: Window, interpolation: Interpolation) -> Array:
    """The window's pixels. The rest of the resized picture is never computed."""
    pixels, (top, left), (height, width) = photo.pixels, window.corner, window.size
    if window.resized == pixels.shape[:2]:
        return pixels[top : top + height, left : left + width]
    if interpolation == "nearest":
        rows, columns = (_nearest(pixels.shape[axis], window, axis) for axis in (0, 1))
        return pixels.take(rows, 0).take(columns, 1)
    (y, tall), (x, wide) = (_span(photo, window, axis) for axis in (0, 1))
    options = ResizeOptions(
        ResizeAlg.convolution(_FILTERS[interpolation]), crop_box=CropBox(x, y, wide, tall)
    )
    source = ImageData(pixels.shape[1], pixels.shape[0], PixelType.U8x3, pixels.tobytes())
    result = ImageData(width, height, PixelType.U8x3)
    _resizer().resize(source, result, options)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(height, width, 3)


def _span(photo: Photo, window: Window, axis: int) -> tuple[float, float]:
    """The window's start and length along an axis, in the pixels at hand."""
    extent, resized = photo.size[axis] / photo.reduction, window.resized[axis]
    start, length = window.corner[axis] * extent / resized, window.size[axis] * extent / resized
    # The resizer refuses a box that passes the edge by a rounding error.
    return start, length if start + length <= extent else extent - start - 1e-9


def _nearest(side: int, window: Window, axis: int) -> Array:
    """In float32 and without a half-pixel shift, as torch picks them."""
    places = np.arange(window.size[axis]) + window.corner[axis]
    step = np.float32(side) / np.float32(window.resized[axis])
    picked: Array = np.minimum((places.astype(np.float32) * step).astype(np.intp), side - 1)
    return picked
