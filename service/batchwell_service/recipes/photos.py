"""What the `image` and `buckets` recipes share."""

from typing import Any, Literal

import cv2
import msgspec
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample
from batchwell_service.base.options import Color, Mean, Std, overridable
from batchwell_service.data import draws, kinds
from batchwell_service.data.followers import refuse_what_cannot_follow
from batchwell_service.data.geometry import FOLLOWING, Geometry, ResizedCrop
from batchwell_service.data.imaging.limits import MAX_PIXELS
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.imaging.resize import Interpolation, Window, centred, covering
from batchwell_service.data.items import Captions, Item, Photo, View
from batchwell_service.data.selection import Selection
from batchwell_service.recipes.base import Needs, Recipe, RecipeOptions
from batchwell_service.sources.base import Source

PICTURES = Needs(
    {"image": kinds.Picture},
    (),
    "pictures; use a source of type folder, table, tar, lmdb, coco or python",
)


class PhotoOptions(RecipeOptions):
    interpolation: Interpolation = overridable("bilinear")
    hflip: bool = overridable(False)
    background: Color = overridable(255)
    channel_order: Literal["rgb", "bgr"] = overridable("rgb")
    mean: Mean = overridable(0.0)
    std: Std = overridable(1.0)


def random_corner(rng: np.random.Generator, resized: Pair, size: Pair) -> Pair:
    return draws.integer(rng, 0, resized[0] - size[0]), draws.integer(rng, 0, resized[1] - size[1])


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
            key: picture
            if isinstance(kind, kinds.Picture)
            else msgspec.structs.replace(kind, shape=None)
            for key, kind in theirs.items()
            if key not in self._unwanted
        }
        self._followers = [key for key, kind in carried.items() if isinstance(kind, FOLLOWING)]
        holder = kinds.Fields(kinds=carried, other=source.other_kind)
        self.field_kinds = {"fields": holder, "image": picture}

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
        if self._common.interpolation == "nearest":
            needed = None  # a reduced JPEG's pixels are averages
        return View(item.get("image"), self._common.background, needed, is_kept)

    @staticmethod
    def _crop(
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
        size = size or resized
        corner = random_corner(rng, resized, size) if rng else centred(resized, size)
        window, interpolation = Window(resized, corner, size), options.interpolation
        return ResizedCrop(view.size, window, interpolation, is_flipped, is_drawn=bool(rng))

    def _sample(self, number: int, item: Item, view: View, geometry: Geometry) -> dict[str, Any]:
        image = self._finished(geometry.picture(view))
        fields = self._fields(number, item, view)
        for key in self._followers:
            kind = self._source.field_kinds[key]
            moved = geometry.follow(key, item.get(key), kind, view)
            fields[key] = self._finished(moved) if isinstance(kind, kinds.Picture) else moved
        return {"image": image, "fields": fields}

    def _fields(self, number: int, item: Item, view: View) -> Item:
        fields = {key: value for key, value in item.items() if key not in self._unwanted}
        if self._is_strict:
            source = self._source
            refuse_what_cannot_follow(fields, view.size, source.field_kinds, source.name(number))
        return fields

    def _finished(self, planes: Array) -> Array:
        planes = planes if self._picture.channel_order == "bgr" else planes[::-1]
        return cv2.merge(list(planes)) if self._picture.layout == "hwc" else planes
