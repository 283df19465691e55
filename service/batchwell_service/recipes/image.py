"""The `image` recipe. docs/images.md explains each option."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import cv2
import numpy as np
import pydantic

from batchwell.wire.batch import Array, Tensor
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Size, overridable
from batchwell_service.data import draws
from batchwell_service.data.collation import uneven_error
from batchwell_service.data.imaging.resize import Pair, Photo, Window, centred, covering, cut
from batchwell_service.data.imaging.warp import planes
from batchwell_service.recipes.base import Selection
from batchwell_service.recipes.photos import PhotoOptions, PhotoRecipe, random_corner
from batchwell_service.sources.base import Source
from batchwell_service.sources.pose import PoseSource

_Share = Annotated[float, pydantic.Field(ge=1e-4, le=1)]
_Ratio = Annotated[float, pydantic.Field(ge=0.01, le=100)]
_BOX_TRIES = 10


class ImageOptions(PhotoOptions):
    only_annotated: bool = False

    size: Size | None = overridable(None)
    resize: int | None = overridable(None, ge=1, le=8192)
    crop: Literal["center", "random", "random_resized"] = overridable("center")
    crop_area: tuple[_Share, _Share] = overridable((0.08, 1.0))
    crop_ratio: tuple[_Ratio, _Ratio] = overridable((3 / 4, 4 / 3))
    layout: Literal["chw", "hwc"] = overridable("chw")

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.crop != "center" and not self.size:
            raise ValueError(f"crop: {self.crop} needs a size; add it")
        if self.size and self.resize and self.resize < min(self.size):
            raise ValueError(f"resize {self.resize} is under size {min(self.size)}; raise it")
        for name in ("crop_area", "crop_ratio"):
            least, most = getattr(self, name)
            if least > most:
                raise ValueError(f"{name} is [{least}, {most}]; put the lower number first")
        if self.layout == "hwc" and (self.mean, self.std) != ((0, 0, 0), (1, 1, 1)):
            raise ValueError("layout: hwc gives plain uint8 pixels; remove mean and std")
        return self


class ImageRecipe(PhotoRecipe):
    options_type = ImageOptions

    def __init__(self, options: ImageOptions, source: Source) -> None:
        super().__init__(options, source)
        self._options, self._crop = options, options.crop if options.augment else "center"
        self.selection = (
            _annotated(source) if options.only_annotated else Selection(self._repeated_items())
        )

    def make(self, row: int, rng: np.random.Generator) -> dict[str, Any]:
        item, is_flipped = int(self.selection.items[row]), self._draw_flip(rng)
        image = self._finished(self._planes(item, rng), is_flipped)
        if self._options.layout == "hwc":
            image = cv2.merge(list(image))
        options = self._options
        is_moved = bool(options.size or options.resize or (options.hflip and options.augment))
        return {"image": image, "fields": {"label": 0, **self._fields(item, is_moved)}}

    def collate(self, samples: Sequence[dict[str, Any]], rows: Array, valid: Array) -> Any:
        images = [sample["image"] for sample in samples]
        wrap = self._normalized if self._options.layout == "chw" else Tensor
        is_even = "image" not in self.lists
        if is_even and len(shapes := {image.shape for image in images}) > 1:
            raise uneven_error("image", [f"of the shape {shape}" for shape in shapes])
        return {
            **self._field_columns(samples),
            "image": wrap(images) if is_even else [wrap(image) for image in images],
            "index": rows,
            "valid": valid,
        }

    def telling_rows(self) -> list[int]:
        """Two whose pictures come out in different sizes, if there are any."""
        if self._options.size:
            return []
        sizes, side = self._sizes[self.selection.items], self._options.resize
        known = np.flatnonzero(sizes.all(axis=1))
        others = known[(sizes[known] != sizes[known[:1]]).any(axis=1)]

        def resized(row: int) -> Pair:
            height, width = sizes[row].tolist()
            return covering((height, width), (side, side)) if side else (height, width)

        odd = (row for row in map(int, others) if resized(row) != resized(known[0]))
        return [] if (row := next(odd, None)) is None else [int(known[0]), row]

    def choose_lists(self, uneven: frozenset[str] | None, tried: ImageOptions) -> frozenset[str]:
        options = self._options
        if uneven is not None and (options.size, options.resize) == (tried.size, tried.resize):
            return uneven
        is_uneven = not options.size and (self.telling_rows() or not self._sizes.any())
        return (uneven or frozenset()) - {"image"} | ({"image"} if is_uneven else set())

    def meta(self) -> dict[str, Any]:
        size = self._options.size or (None, None)
        shape = [3, *size] if self._options.layout == "chw" else [*size, 3]
        return {"shapes": {"image": shape}, "classes": self._images.classes()}

    def warm_up(self) -> None:
        if self._options.size or self._options.resize:
            super().warm_up()

    def _planes(self, item: int, rng: np.random.Generator) -> Array:
        options, size = self._options, self._options.size
        if size and self._crop == "random_resized":
            return self._random_resized(item, size, rng)
        side = options.resize or 0
        least = (max(size[0], side), max(size[1], side)) if size else (side, side)
        if not any(least):
            return planes(self._load(item, None, self._cache()).picture.whole())
        choose = functools.partial(random_corner, rng) if self._crop == "random" else None
        return self._cut(item, least, least, size, choose).planes

    def _random_resized(self, item: int, size: Pair, rng: np.random.Generator) -> Array:
        options = self._options
        # Even the smallest box must keep its detail.
        narrowest = min(options.crop_ratio[0], 1 / options.crop_ratio[1])
        side = math.ceil(max(size) / (narrowest * math.sqrt(options.crop_area[0])))
        picture = self._load(item, (side, side), self._cache()).picture
        corner, box = _draw_box(rng, picture.shape, options)
        part = Photo(picture.cropped(corner, box), box)
        return cut(part, Window(size, (0, 0), size), options.interpolation)


def _draw_box(rng: np.random.Generator, shape: Pair, options: ImageOptions) -> tuple[Pair, Pair]:
    """A corner and a size: uniform in area, and in the logarithm of width over height."""
    narrowest, widest = options.crop_ratio
    for _ in range(_BOX_TRIES):
        area = math.prod(shape) * draws.uniform(rng, *options.crop_area)
        ratio = math.exp(draws.uniform(rng, math.log(narrowest), math.log(widest)))
        box = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < box[0] <= shape[0] and 0 < box[1] <= shape[1]:
            return random_corner(rng, shape, box), box
    height, width = round(shape[1] / narrowest) or 1, round(shape[0] * widest) or 1
    box = min(shape[0], height), min(shape[1], width)
    return centred(shape, box), box


def _annotated(source: Source) -> Selection:
    if not isinstance(source, PoseSource):
        raise InvalidInput("only_annotated needs a source of type coco; remove the option")
    items = np.flatnonzero(np.diff(source.people.starts))
    if not len(items):
        raise InvalidInput("no photo has an annotation; remove the option only_annotated")
    reason, count = "photos without an annotation (only_annotated)", len(source) - len(items)
    return Selection(items, left_out={reason: count} if count else {})
