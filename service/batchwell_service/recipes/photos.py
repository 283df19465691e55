"""What the `image` and `buckets` recipes share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from batchwell.wire.batch import Array, Normalization, Tensor
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.base.options import Color, Mean, Std, overridable
from batchwell_service.data import draws
from batchwell_service.data.collation import collate, is_picture, is_torch_tensor, sendable
from batchwell_service.data.current_cache import NO_CACHE, PictureCache, current_cache
from batchwell_service.data.imaging.decode import MAX_PIXELS, reduction_for
from batchwell_service.data.imaging.picture import Picture
from batchwell_service.data.imaging.resize import (
    Interpolation,
    Pair,
    Photo,
    Window,
    centred,
    covering,
    cut,
)
from batchwell_service.recipes.base import Recipe, RecipeOptions
from batchwell_service.sources.base import Source
from batchwell_service.sources.image_set import ImageSet
from batchwell_service.sources.images import Images
from batchwell_service.sources.pose import PoseSource
from batchwell_service.sources.pose_images import PoseImages

_NUMBER_FIELDS = ("label", "image_id")
_MOST_CROPS_KEPT = 64  # by area; a very thin picture would be huge if it were resized whole

Chooser = Callable[[Pair, Pair], Pair]  # from the resized picture's size and the crop's, its corner


class Cut(NamedTuple):
    planes: Array
    original_size: Pair
    window: Window


class PhotoOptions(RecipeOptions):
    interpolation: Interpolation = overridable("bilinear")
    hflip: bool = overridable(False)
    background: Color = overridable(255)
    channel_order: Literal["rgb", "bgr"] = overridable("rgb")
    mean: Mean = overridable(0.0)
    std: Std = overridable(1.0)


def images_of(source: Source) -> Images:
    images = PoseImages(source) if isinstance(source, PoseSource) else source.as_images()
    if images is None:
        raise InvalidInput(
            "this recipe needs pictures; use a source of type folder, tar, lmdb, coco or python"
        )
    return images


def random_corner(rng: np.random.Generator, resized: Pair, size: Pair) -> Pair:
    return draws.integer(rng, 0, resized[0] - size[0]), draws.integer(rng, 0, resized[1] - size[1])


class PhotoRecipe(Recipe):
    """A sample is a dict of `image`, the source's `fields`, and whatever a subclass adds."""

    own_keys = frozenset({"image", "index", "valid"})

    def __init__(self, options: PhotoOptions, source: Source) -> None:
        self._common, self._source, self._images = options, source, images_of(source)
        # The user's code may give other pixels each time.
        self.can_cache = isinstance(source, ImageSet | PoseSource)

    def prefetch(self, rows: Sequence[int]) -> None:
        self._images.prefetch(self.selection.items[list(rows)].tolist())

    def warm_up(self) -> None:
        dot = Photo(Picture.of(np.zeros((1, 1, 3), np.uint8)), (1, 1))
        cut(dot, Window((2, 2), (0, 0), (2, 2)), self._common.interpolation)

    @staticmethod
    def picture(batch: dict[str, Any], number: int, meta: dict[str, Any]) -> dict[str, Array]:
        options, image = meta["options"], batch["image"][number]
        pixels = image if options.get("layout") == "hwc" else image.transpose(1, 2, 0)
        bgr = pixels if options["channel_order"] == "bgr" else pixels[..., ::-1]
        title = f"{pixels.shape[0]}x{pixels.shape[1]} {batch['path'][number]}"
        if caption := "caption" in batch and batch["caption"][number]:
            title += f"\n{caption}"
        return {title: np.ascontiguousarray(bgr)}

    @functools.cached_property
    def _sizes(self) -> Array:
        return self._images.sizes()

    def _repeated_items(self) -> Array:
        items, repeats = np.arange(len(self._source)), self._images.repeats()
        return items if repeats is None else np.repeat(items, repeats)

    def _cut(
        self, item: int, least: Pair, needed: Pair, size: Pair | None, choose: Chooser | None
    ) -> Cut:
        """Resizes a photo to cover `least`, and crops `size`: centred, or where `choose` says.

        The cache gets the resized picture, or if the crop is always the same, only that.
        """
        options = self._common
        what = (least, needed, options.background, options.interpolation, not choose and size)
        cache = self._cache()
        found = cache.find(item, what) or self._load(item, needed)
        resized = covering(found.size, least)
        if not size and math.prod(resized) > MAX_PIXELS:
            raise BadSample(f"resized, it would be over the limit of {MAX_PIXELS:,} pixels")
        size = size or resized
        window = Window(resized, (choose or centred)(resized, size), size)
        kept = Window(resized, (0, 0), resized) if choose else window
        if not isinstance(found, Photo):
            planes = found.array
        elif math.prod(kept.size) <= _MOST_CROPS_KEPT * math.prod(size) and cache.admits(
            3 * math.prod(kept.size)
        ):
            planes = cut(found, kept, options.interpolation)
            cache.keep(item, what, planes, found.size)
        else:
            return Cut(cut(found, window, options.interpolation), found.size, window)
        top, left = window.corner if choose else (0, 0)
        return Cut(planes[:, top : top + size[0], left : left + size[1]], found.size, window)

    def _cache(self) -> PictureCache:
        return current_cache() if self.can_cache else NO_CACHE

    def _load(self, item: int, needed: Pair | None, cache: PictureCache = NO_CACHE) -> Photo:
        if self._common.interpolation == "nearest":
            needed = None  # a reduced JPEG's pixels are averages
        background, size = self._common.background, self._sizes[item].tolist() if needed else []
        open_it = functools.partial(self._images.open_picture, item, background, needed)
        picture = cache.picture(item, (background, reduction_for(size, needed)), open_it)
        for reduction in (1, 2, 4, 8) if needed else ():
            if (-(-size[0] // reduction), -(-size[1] // reduction)) == picture.shape:
                return Photo(picture, (size[0], size[1]), reduction)
        return Photo(picture, picture.shape)

    def _draw_flip(self, rng: np.random.Generator) -> bool:
        """Always draws, so that the option leaves the later draws as they are."""
        return draws.chance(rng, 0.5) and self._common.hflip and self._common.augment

    def _finished(self, planes: Array, is_flipped: bool) -> Array:
        if is_flipped:
            planes = cv2.flip(planes.reshape(-1, planes.shape[2]), 1).reshape(planes.shape)
        return planes if self._common.channel_order == "bgr" else planes[::-1]

    def _normalized(self, images: Array | list[Array]) -> Tensor:
        return Tensor(images, normalization=Normalization(self._common.mean, self._common.std))

    def free_fields(self, sample: dict[str, Any]) -> dict[str, Any]:
        return self._carried(sample) | {"image": sample["image"]}

    def _fields(self, item: int, is_moved: bool) -> dict[str, Any]:
        if is_moved:
            self._images.refuse_what_cannot_follow(item)
        return self._images.fields(item)

    def _carried(self, sample: dict[str, Any]) -> dict[str, Any]:
        """The source's fields. One that is named like a key of the batch's own gets a prefix."""
        fields = dict(sample["fields"])
        for key in self.own_keys & fields.keys():
            name = key
            while name in fields:
                name = f"source_{name}"
            fields[name] = fields.pop(key)
        return fields

    def _field_columns(self, samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
        # A column of a metadata file may have gaps, and must not change its type between batches.
        has_gaps = isinstance(self._source, ImageSet)
        carried = [self._carried(sample) for sample in samples]
        return {
            key: _column(key, [fields.get(key) for fields in carried], has_gaps, self.lists)
            for key in dict.fromkeys(key for fields in carried for key in fields)
        }


def _column(key: str, values: list[Any], has_gaps: bool, lists: frozenset[str]) -> Any:
    """Arrays, labels and a dataset's numbers are stacked. Any other field is a list."""
    if all(type(value) is str for value in values):
        return values
    numbers = (int, float) if key in _NUMBER_FIELDS or not has_gaps else ()
    if key in lists or not any(
        isinstance(each, (np.ndarray, np.generic, *numbers))
        or is_torch_tensor(each)
        or is_picture(each)
        for each in values
    ):
        return sendable(values, key)
    return collate([{key: value} for value in values], (), lists)[key]
