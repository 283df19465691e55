"""What the `image` and `buckets` recipes share."""

import math
from typing import Any

import cv2
import msgspec
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.base.options import Color, overridable
from batchwell_service.data import draws, kinds
from batchwell_service.data.followers import refuse_what_cannot_follow
from batchwell_service.data.geometry import FOLLOWING, Geometry, ResizedCrop, zoom_of
from batchwell_service.data.imaging.limits import MAX_PIXELS
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.imaging.resize import Interpolation, Window, centred, covering
from batchwell_service.data.items import Captions, Item, Photo, View
from batchwell_service.data.selection import Selection
from batchwell_service.recipes.base import Needs, PictureOptions, Recipe
from batchwell_service.sources.base import Source

PICTURES = Needs(
    {"image": kinds.Picture},
    (),
    "pictures; use a source of type folder, table, tar, lmdb, coco or python",
)


class PhotoOptions(PictureOptions):
    interpolation: Interpolation = overridable("bilinear")
    hflip: bool = overridable(False)
    background: Color = overridable(255)
    with_transform: bool = overridable(False)


def random_corner(rng: np.random.Generator, resized: Pair, size: Pair) -> Pair:
    return draws.integer(rng, 0, resized[0] - size[0]), draws.integer(rng, 0, resized[1] - size[1])


def _zoomed(picture: kinds.Picture, zoom: float) -> kinds.Picture:
    sides = zip(picture.layout, picture.shape or (), strict=False)
    shape = tuple(round(side * zoom) if side and axis != "c" else side for axis, side in sides)
    return msgspec.structs.replace(picture, zoom=zoom, shape=shape or None)


class PhotoRecipe(Recipe):
    """A sample is a dict of `image`, the source's `fields`, and whatever a subclass adds."""

    source_needs = PICTURES

    def __init__(
        self, options: PhotoOptions, source: Source, picture: kinds.Picture, moves: bool = True
    ) -> None:
        self._common, self._source, self._picture = options, source, picture
        self._is_strict = moves and not isinstance(source.other_kind, kinds.Record)
        self.selection = Selection.of(len(source), source.index_columns.get("repeats"))
        theirs = source.field_kinds
        self._unwanted = {"image", *(key for key, kind in theirs.items() if kind.on_request)}
        carried = {
            key: _zoomed(picture, kind.zoom)
            if isinstance(kind, kinds.Picture)
            else msgspec.structs.replace(kind, shape=None)
            for key, kind in theirs.items()
            if key not in self._unwanted
        }
        self._followers = [key for key, kind in carried.items() if isinstance(kind, FOLLOWING)]
        holder = kinds.Fields(kinds=carried, other=source.other_kind)
        self.field_kinds = {"fields": holder, "image": picture}
        if options.with_transform:
            self.field_kinds["transform"] = kinds.Array(shape=(2, 3), dtype="float32")
        # A crop lies on the pixels of the smallest partner.
        self._grid = math.lcm(*(max(round(1 / zoom_of(kind)), 1) for kind in carried.values()))

    def _refuse_off_grid(self, sides: Any) -> None:
        if np.any(np.remainder(sides, self._grid)):
            raise InvalidInput(
                f"a partner is {self._grid} times smaller than its picture, so the sides of a "
                f"sample must be multiples of {self._grid}; change the recipe's size, or its "
                "factor"
            )

    def _on_grid(self, pair: Pair) -> Pair:
        return pair[0] - pair[0] % self._grid, pair[1] - pair[1] % self._grid

    def meta(self) -> dict[str, Any]:
        return {"classes": self._source.set_facts().get("classes", [])}

    def warm_up(self) -> None:
        dot = View(Photo.of(np.zeros((1, 1, 3), np.uint8)))
        self._crop(self._common, dot, (2, 2), None, None, is_flipped=False).picture(dot)

    @staticmethod
    def _draw_flip(options: PhotoOptions, rng: np.random.Generator) -> bool:
        """Always draws, so that the option leaves the later draws as they are."""
        return draws.chance(rng, 0.5) and options.hflip and options.augment

    def _read(self, number: int, rng: np.random.Generator) -> Item:
        item = self._source.read_item(number)
        if isinstance(captions := item.get("caption"), Captions):
            chosen = draws.integer(rng, 0, len(captions) - 1)
            return item | {"caption": captions[chosen if self._common.augment else 0]}
        return item

    def _view(self, item: Item, needed: Pair | None, is_kept: bool) -> View:
        # A reduced JPEG's pixels are averages, and would not lie on a smaller partner's.
        if self._common.interpolation == "nearest" or self._grid > 1:
            needed = None
        return View(item.get("image"), self._common.background, needed, is_kept)

    def _crop(
        self,
        options: PhotoOptions,
        view: View,
        least: Pair,
        size: Pair | None,
        rng: np.random.Generator | None,
        is_flipped: bool,
    ) -> ResizedCrop:
        """Resizes to cover `least`, and crops `size`: at random with `rng`, else centred."""
        resized = covering(view.size, least)
        if not size and resized[0] * resized[1] > MAX_PIXELS:
            raise BadSample(f"resized, it would be over the limit of {MAX_PIXELS:,} pixels")
        size = size or self._on_grid(resized)
        corner = random_corner(rng, resized, size) if rng else centred(resized, size)
        window, interpolation = Window(resized, self._on_grid(corner), size), options.interpolation
        return ResizedCrop(view.size, window, interpolation, is_flipped, is_drawn=bool(rng))

    def _sample(self, number: int, item: Item, view: View, geometry: Geometry) -> dict[str, Any]:
        image = self._finished(geometry.picture(view))
        fields = self._fields(number, item, view)
        for key in self._followers:
            kind = self._source.field_kinds[key]
            moved = geometry.follow(key, item.get(key), kind, view)
            fields[key] = self._finished(moved) if isinstance(kind, kinds.Picture) else moved
        matrix = {"transform": geometry.matrix} if self._common.with_transform else {}
        return {"image": image, "fields": fields, **matrix}

    def _fields(self, number: int, item: Item, view: View) -> Item:
        fields = {key: value for key, value in item.items() if key not in self._unwanted}
        if self._is_strict:
            source = self._source
            refuse_what_cannot_follow(fields, view.size, source.field_kinds, source.name(number))
        return fields

    def _finished(self, planes: Array) -> Array:
        planes = planes if self._picture.channel_order == "bgr" else planes[::-1]
        return cv2.merge(list(planes)) if self._picture.layout == "hwc" else planes
