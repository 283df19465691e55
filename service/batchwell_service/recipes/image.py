"""The `image` recipe. docs/images.md explains each option."""

import math
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
import pydantic

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Size, overridable
from batchwell_service.data import draws, kinds
from batchwell_service.data.geometry import ResizedCrop
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.imaging.resize import Window, centred, covering
from batchwell_service.data.items import Item, View
from batchwell_service.recipes.photos import PhotoOptions, PhotoRecipe, random_corner
from batchwell_service.sources.base import Source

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
        self._options, self._mode = options, options.crop if options.augment else "center"
        moves = bool(options.size or options.resize or (options.hflip and options.augment))
        size, is_planar = options.size or (None, None), options.layout == "chw"
        picture = kinds.Picture(
            shape=(3, *size) if is_planar else (*size, 3),
            channel_order=options.channel_order,
            layout=options.layout,
            mean=options.mean if is_planar else (),
            std=options.std,
            sizing=(options.size, options.resize),
        )
        super().__init__(options, source, picture, moves)
        if options.only_annotated:
            self._keep_annotated()
        if not options.size:
            picture = msgspec.structs.replace(picture, odd_rows=self._odd_rows())
            self.field_kinds = {**self.field_kinds, "image": picture}

    def _keep_annotated(self) -> None:
        if not (poses := self._source.index_columns.get("poses")):
            raise InvalidInput("only_annotated needs a source of type coco; remove the option")
        if not (is_annotated := np.diff(poses.people.starts) > 0).any():
            raise InvalidInput("no photo has an annotation; remove the option only_annotated")
        reason = "photos without an annotation (only_annotated)"
        self.selection = self.selection.where(is_annotated[self.selection.items], reason)

    def _odd_rows(self) -> tuple[int, ...] | None:
        """Two whose pictures come out in different sizes, if there are any."""
        if (sizes := self._source.index_columns.get("size")) is None or not np.any(sizes):
            return ()
        sizes, side = np.asarray(sizes)[self.selection.items], self._options.resize
        known = np.flatnonzero(sizes.all(axis=1))
        others = known[(sizes[known] != sizes[known[:1]]).any(axis=1)]

        def resized(row: int) -> Pair:
            height, width = sizes[row].tolist()
            return covering((height, width), (side, side)) if side else (height, width)

        odd = (row for row in map(int, others) if resized(row) != resized(known[0]))
        return None if (row := next(odd, None)) is None else (int(known[0]), row)

    def make(self, row: int, rng: np.random.Generator) -> dict[str, Any]:
        number, is_flipped = int(self.selection.items[row]), self._draw_flip(rng)
        item = self._source.read_item(number)
        sample = self._sample(number, item, *self._geometry(item, rng, is_flipped))
        return sample | {"fields": {"label": 0, **sample["fields"]}}

    def warm_up(self) -> None:
        if self._options.size or self._options.resize:
            super().warm_up()

    def _geometry(
        self, item: Item, rng: np.random.Generator, is_flipped: bool
    ) -> tuple[View, ResizedCrop]:
        options, size, side = self._options, self._options.size, self._options.resize or 0
        if size and self._mode == "random_resized":
            # Even the smallest box must keep its detail.
            narrowest = min(options.crop_ratio[0], 1 / options.crop_ratio[1])
            side = math.ceil(max(size) / (narrowest * math.sqrt(options.crop_area[0])))
            view = self._view(item, (side, side), is_kept=True)
            picture, original, by = view.opened
            (top, left), (height, width) = _draw_box(rng, picture.shape, options)
            box, window = (
                ((top * by, left * by), (height * by, width * by)),
                Window(size, (0, 0), size),
            )
            return view, ResizedCrop(original, window, options.interpolation, is_flipped, box=box)
        least = (max(size[0], side), max(size[1], side)) if size else (side, side)
        view = self._view(item, least if any(least) else None, is_kept=not any(least))
        drawing = rng if self._mode == "random" else None
        return view, self._crop(view, least if any(least) else view.size, size, drawing, is_flipped)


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
