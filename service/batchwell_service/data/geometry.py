"""One affine map from a photo to a sample, which every field follows by its kind."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.data import kinds
from batchwell_service.data.imaging import warp
from batchwell_service.data.imaging.picture import Opened, Pair
from batchwell_service.data.imaging.resize import Interpolation, Window, cut
from batchwell_service.data.items import Color, View

FOLLOWING = (kinds.Picture, kinds.Mask, kinds.Boxes, kinds.Keypoints)
_MOST_CROPS_KEPT = 64  # by area; a very thin picture would be huge if it were resized whole


def zoom_of(kind: kinds.Kind) -> float:
    return kind.zoom if isinstance(kind, kinds.Picture | kinds.Mask) else 1


def times(pair: Any, zoom: float) -> Pair:
    return round(pair[0] * zoom), round(pair[1] * zoom)


def zoomed_matrix(matrix: Array, zoom: float) -> Array:
    """The same map between pictures whose sides are `zoom` times as long."""
    linear, centre = matrix[:, :2], np.full(2, (zoom - 1) / 2)
    return np.column_stack([linear, zoom * matrix[:, 2] + centre - linear @ centre])


def _along_axes(mask: Array, inverse: Array, size: Pair, fill: int) -> Array:
    """Whole rows and columns are picked, which is many times quicker than single pixels."""
    y, x = (
        np.floor(inverse[axis, axis] * np.arange(count) + (inverse[axis, 2] + 0.5)).astype(np.intp)
        for axis, count in ((1, size[0]), (0, size[1]))
    )
    nearest: Array = mask.take(y, 0, mode="clip").take(x, 1, mode="clip")
    nearest[(y < 0) | (y >= mask.shape[0])] = fill
    nearest[:, (x < 0) | (x >= mask.shape[1])] = fill
    return nearest


class Geometry(ABC):
    matrix: Array  # (2, 3), from the photo's pixel centres to the sample's, with any flip
    size: Pair  # the sample's
    is_flipped: bool

    @abstractmethod
    def picture(self, view: View) -> Array:
        """(3, H, W) BGR planes, resampled once from only the pixels that they show."""

    @abstractmethod
    def zoomed(self, zoom: float) -> "Geometry":
        """The same patch of a picture whose sides are `zoom` times as long."""

    def keypoints(self, points: Array, mirror: Any) -> Array:
        moved = points.take(mirror, -2) if self.is_flipped else points.copy()
        moved[..., :2] = warp.apply(self.matrix, moved[..., :2]) * (moved[..., 2:] > 0)
        return moved

    def boxes(self, boxes: Array) -> Array:
        """Each one's hull, cut to the sample. None is dropped, so that their labels still match."""
        corners = np.reshape(boxes, (-1, 4))[:, [[0, 1], [2, 1], [0, 3], [2, 3]]]
        moved = (warp.apply(self.matrix, corners - 0.5) + 0.5).clip(0, self.size[::-1])
        return np.hstack([moved.min(axis=1), moved.max(axis=1)]).astype(np.float32)

    def mask(self, mask: Array, fill: int) -> Array:
        """Each pixel takes the value of the nearest one."""
        rows, columns = np.ogrid[: self.size[0], : self.size[1]]
        inverse = cv2.invertAffineTransform(self.matrix)
        if not inverse[0, 1] and not inverse[1, 0]:
            return _along_axes(mask, inverse, self.size, fill)
        x, y = (
            np.floor(a * columns + b * rows + (shift + 0.5)).astype(np.intp)
            for a, b, shift in inverse
        )
        is_inside = (x >= 0) & (x < mask.shape[1]) & (y >= 0) & (y < mask.shape[0])
        nearest: Array = mask[y * is_inside, x * is_inside]
        nearest[~is_inside] = fill
        return nearest

    def follow(self, name: str, value: Any, kind: kinds.Kind, leader: View) -> Any:
        """A field of the item whose picture is `leader`."""
        value = View(value, leader.background) if isinstance(kind, kinds.Picture) else value
        shape, zoom = value.size if isinstance(value, View) else np.shape(value), zoom_of(kind)
        if isinstance(kind, kinds.Boxes):
            if shape[1:] != (4,) and shape != (0,):
                raise InvalidInput(f"{name!r} has the shape {shape}; give boxes as (N, 4)")
        elif isinstance(kind, kinds.Keypoints):
            if len(shape) < 2 or shape[-1] != 3:
                raise InvalidInput(f"{name!r} has the shape {shape}; give keypoints as (N, K, 3)")
            if (self.is_flipped or kind.mirror) and sorted(kind.mirror or ()) != [
                *range(shape[-2])
            ]:
                raise InvalidInput(f"{name!r} needs a 'mirror' that names each of its joints once")
        elif len(shape) != 2 or not np.allclose(np.divide(shape, zoom), leader.size, rtol=0):
            times = f", of which it should be {zoom:g} times" if zoom != 1 else ""
            raise BadSample(
                f"its {name!r} has the shape {shape}, and its picture {leader.size}{times}"
            )
        is_picture = isinstance(value, View)
        return self.zoomed(zoom).picture(value) if is_picture else self.moved(value, kind)

    def moved(self, value: Any, kind: kinds.Kind) -> Array:
        """A mask, boxes or keypoints."""
        if isinstance(kind, kinds.Keypoints):
            return self.keypoints(np.asarray(value, np.float32), kind.mirror)
        if not isinstance(kind, kinds.Mask):
            return self.boxes(value)
        geometry, mask = self.zoomed(kind.zoom), np.asarray(value)
        if kind.is_fill_an_object and geometry.reaches_beyond(mask.shape):
            raise InvalidInput(
                f"the masks hold only 0 and {kind.fill}, so padding of {kind.fill} would count as "
                "the object; give their entry in 'paired' an 'ignore_id', or 'colors: [0, 255]' "
                "for the ids 0 and 1"
            )
        return geometry.mask(mask, kind.fill)

    def reaches_beyond(self, shape: tuple[int, ...]) -> bool:
        corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * np.subtract(self.size[::-1], 1.0)
        pixels = np.floor(warp.apply(cv2.invertAffineTransform(self.matrix), corners) + 0.5)
        return bool((pixels < 0).any() or (pixels >= shape[::-1]).any())


@dataclass
class Warp(Geometry):
    """Any affine map, with a bilinear filter."""

    matrix: Array
    size: Pair
    padding: Color
    is_flipped: bool = False
    antialias: bool = True

    def zoomed(self, zoom: float) -> "Warp":
        return replace(self, matrix=zoomed_matrix(self.matrix, zoom), size=times(self.size, zoom))

    def picture(self, view: View) -> Array:
        picture, padding = view.opened.picture, self.padding[::-1]
        return warp.warp_planes(picture, self.matrix, self.size, padding, self.antialias)


@dataclass
class ResizedCrop(Geometry):
    """A map along the axes, with the filters of Pillow and torchvision."""

    original: Pair  # the photo's size
    window: Window
    interpolation: Interpolation
    is_flipped: bool = False
    is_drawn: bool = False  # the window's corner will be another the next time
    box: tuple[Pair, Pair] | None = None  # the corner and size of the part that is resized

    def __post_init__(self) -> None:
        self.size = self.window.size

    @property
    def matrix(self) -> Array:  # type: ignore[override]
        (resized, corner, _), (start, part) = self.window, self.box or ((0, 0), self.original)
        y, x = scale = np.divide(resized, part)
        # When it shrinks, `nearest` takes the first pixel of each span, and not the middle one.
        least = 0 if self.interpolation == "nearest" else -1
        top, left = np.maximum(scale / 2 - 0.5, least) - scale * start - corner
        matrix = np.array([[x, 0, left], [0, y, top]])
        return warp.mirrored(matrix, self.size[1]) if self.is_flipped else matrix

    def zoomed(self, zoom: float) -> "ResizedCrop":
        """Under a zoom below 1, corners and sizes must be whole pixels of the smaller picture."""
        if zoom == 1:
            return self
        resized, corner, size = self.window
        # The whole may not come to whole pixels, and only sets the scale.
        whole: Any = tuple(round(side * zoom, 6) for side in resized)
        window = Window(whole, times(corner, zoom), times(size, zoom))
        box = self.box and (times(self.box[0], zoom), times(self.box[1], zoom))
        return replace(self, original=times(self.original, zoom), window=window, box=box)

    def picture(self, view: View) -> Array:
        is_cached = view.photo.cache.is_on and not view.is_kept
        planes = self._through_cache(view) if is_cached else self._cut(view.opened, self.window)
        if self.is_flipped:
            return cv2.flip(planes.reshape(-1, planes.shape[2]), 1).reshape(planes.shape)
        return planes

    def _cut(self, opened: Opened, window: Window) -> Array:
        if self.box:
            top, left, height, width = (each // opened.reduction for each in sum(self.box, ()))
            # The box was drawn on a reduced picture, whose last pixel may reach past the file's.
            rows, columns = opened.picture.shape
            size = min(height, rows - top), min(width, columns - left)
            opened = Opened(opened.picture.cropped((top, left), size), size)
        return cut(opened, window, self.interpolation)

    def _through_cache(self, view: View) -> Array:
        """It gets the resized picture or, if the crop is always the same, only that."""
        (_, _, cache, item), window = view.photo, self.window
        kept = Window(window.resized, (0, 0), window.resized) if self.is_drawn else window
        what, area = (kept, view.needed, view.background, self.interpolation), math.prod(kept.size)
        if entry := cache.find(item, what):
            planes = entry.array
        elif area <= _MOST_CROPS_KEPT * math.prod(self.size) and cache.admits(3 * area):
            cache.keep(item, what, planes := self._cut(view.opened, kept), self.original)
        else:
            return self._cut(view.opened, window)
        top, left = window.corner if self.is_drawn else (0, 0)
        return planes[:, top : top + self.size[0], left : left + self.size[1]]
