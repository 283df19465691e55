"""The `image` recipe. docs/images.md explains each option."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
import pydantic

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Options, Size, overridable
from batchwell_service.data import draws, kinds
from batchwell_service.data.geometry import Geometry, ResizedCrop, Warp
from batchwell_service.data.imaging import warp
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.imaging.resize import Interpolation, Window, centred, covering
from batchwell_service.data.items import Item, NoLabel, View
from batchwell_service.recipes.photos import PhotoOptions, PhotoRecipe, random_corner
from batchwell_service.sources.base import Source
from batchwell_service.transforms.base import Entries

_Share = Annotated[float, pydantic.Field(ge=1e-4, le=1)]
_Ratio = Annotated[float, pydantic.Field(ge=0.01, le=100)]
_Crop = Literal["center", "random", "random_resized"]
_BOX_TRIES = 10
_MOST_PIXELS = 8192 * 8192  # of a sample


class ViewOptions(Options):
    """What is left out is the recipe's."""

    count: int = overridable(1, ge=1, le=32)
    size: Size | None = overridable(None)
    resize: int | None = overridable(None, ge=1, le=8192)
    crop: _Crop | None = overridable(None)
    crop_area: tuple[_Share, _Share] | None = overridable(None)
    crop_ratio: tuple[_Ratio, _Ratio] | None = overridable(None)
    interpolation: Interpolation | None = overridable(None)
    hflip: bool | None = overridable(None)
    transforms: Entries = ()


class ImageOptions(PhotoOptions):
    only_annotated: bool = False
    views: tuple[ViewOptions, ...] = pydantic.Field((), max_length=16)

    size: Size | None = overridable(None)
    resize: int | None = overridable(None, ge=0, le=8192)  # `false` is 0: it only crops
    crop: _Crop = overridable("center")
    crop_area: tuple[_Share, _Share] = overridable((0.08, 1.0))
    crop_ratio: tuple[_Ratio, _Ratio] = overridable((3 / 4, 4 / 3))
    layout: Literal["chw", "hwc"] = overridable("chw")

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        for number in range(len(self.views)):
            if not self.of_view(number).size:
                raise ValueError(f"views[{number}] needs a size; add it")
        pixels = (view.count * math.prod(view.size or self.size or ()) for view in self.views)
        if sum(pixels) > _MOST_PIXELS:
            raise ValueError(f"the views have over {_MOST_PIXELS:,} pixels; lower a size or count")
        if self.crop != "center" and not (self.size or self.views):
            raise ValueError(f"crop: {self.crop} needs a size; add it")
        if self.size and self.resize and self.resize < min(self.size):
            raise ValueError(f"resize {self.resize} is under size {min(self.size)}; raise it")
        if self.resize == 0 and (self.views or self.crop == "random_resized"):
            raise ValueError("resize: false only crops; use crop: random or center, without views")
        if self.with_transform and self.views:
            raise ValueError("views have no one transform; remove with_transform")
        for name in ("crop_area", "crop_ratio"):
            least, most = getattr(self, name)
            if least > most:
                raise ValueError(f"{name} is [{least}, {most}]; put the lower number first")
        if self.layout == "hwc" and (self.mean, self.std) != ((0, 0, 0), (1, 1, 1)):
            raise ValueError("layout: hwc gives plain uint8 pixels; remove mean and std")
        return self

    @pydantic.field_validator("views", mode="before")
    @classmethod
    def _each_by_its_place(cls, views: Any) -> Any:
        if not isinstance(views, list | tuple):
            return views
        return [ViewOptions.parse(view, f"views[{at}]") for at, view in enumerate(views)]

    def of_view(self, number: int) -> "ImageOptions":
        own = self.views[number].model_dump(exclude={"count", "transforms"}, exclude_none=True)
        return self.parse(self.model_dump(exclude={"views"}) | own, f"views[{number}]")

    def differences(self, other: Self) -> dict[str, Any]:
        changed, pairs = super().differences(other), zip(self.views, other.views, strict=True)
        if "views" in changed:
            changed["views"] = {str(at): a.differences(b) for at, (a, b) in enumerate(pairs)}
        return changed

    def overridden(self, overrides: Mapping[str, Any], where: str) -> Self:
        """A view is overridden by its place, since its transforms may name code."""
        others, views = dict(overrides), list(self.views)
        changes, places = others.pop("views", {}), list(map(str, range(len(views))))
        if not isinstance(changes, Mapping) or not all(
            key in places and isinstance(values, Mapping) for key, values in changes.items()
        ):
            raise InvalidInput(
                f"{where}: write 'views' like {{'0': {{'size': 160}}}}; the recipe has {len(views)}"
            )
        for key in others.keys() & ViewOptions.model_fields.keys() if views else ():
            if all(getattr(view, key) is not None for view in views):
                raise InvalidInput(
                    f"{where}: every view sets its own {key!r}; override it in 'views'"
                )
        for key, values in changes.items():
            views[int(key)] = views[int(key)].overridden(values, f"{where}: views[{key}]")
        return PhotoOptions.overridden(
            self.model_copy(update={"views": tuple(views)}), others, where
        )


class ImageRecipe(PhotoRecipe):
    options_type = ImageOptions

    @classmethod
    def transform_lists(cls, options: ImageOptions) -> dict[str, Entries]:
        return {f"views[{n}].transforms": view.transforms for n, view in enumerate(options.views)}

    def __init__(self, options: ImageOptions, source: Source) -> None:
        self._options, picture = options, _picture(options)
        self._views = [options.of_view(number) for number in range(len(options.views))]
        moves = (
            options.size or options.resize or options.views or (options.hflip and options.augment)
        )
        super().__init__(options, source, picture, bool(moves))
        self._refuse_off_grid(options.size or ())
        if options.only_annotated:
            self._keep_annotated()
        if options.views:
            if self._followers:
                raise InvalidInput(
                    f"{self._followers[0]!r} cannot follow several views; remove 'views'"
                )
            counts = tuple(view.count for view in options.views)
            sizes: Any = [
                None if each.interpolation == "nearest" else _needed(each) for each in self._views
            ]
            self._needed_by_views: Any = tuple(np.max(sizes, 0).tolist()) if all(sizes) else None
            self._kind = kinds.Views(entries=tuple(map(_picture, self._views)), counts=counts)
            self.field_kinds = {"fields": self.field_kinds["fields"], "views": self._kind}
        elif not options.size:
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
        options, number = self._options, int(self.selection.items[row])
        item = self._read(number, rng)
        if options.views:
            sample = self._with_views(number, item, rng)
        else:
            is_flipped, needed = self._draw_flip(options, rng), _needed(options)
            is_drawn = options.crop == "random_resized" and options.augment
            view = self._view(item, needed, is_kept=is_drawn or not needed)
            sample = self._sample(
                number, item, view, self._geometry(options, view, rng, is_flipped)
            )
        return sample | {"fields": {"label": NoLabel(), **sample["fields"]}}

    def _with_views(self, number: int, item: Item, rng: np.random.Generator) -> dict[str, Any]:
        view = self._view(item, self._needed_by_views, True)
        view.whole()  # once, for all of them
        pictures = []
        for options in (self._views[entry] for entry in self._kind.entry_numbers()):
            geometry = self._geometry(options, view, rng, self._draw_flip(options, rng))
            pictures.append(self._finished(geometry.picture(view)))
        return {"views": pictures, "fields": self._fields(number, item, view)}

    def warm_up(self) -> None:
        if self._options.size or self._options.resize or self._options.views:
            super().warm_up()

    def _geometry(
        self, options: ImageOptions, view: View, rng: np.random.Generator, is_flipped: bool
    ) -> Geometry:
        size, crop = options.size, options.crop if options.augment else "center"
        if size and crop == "random_resized":
            picture, original, by = view.opened
            (top, left), (height, width) = _draw_box(rng, picture.shape, options)
            sides = self._on_grid((max(height * by, self._grid), max(width * by, self._grid)))
            box = self._on_grid((top * by, left * by)), sides
            window = Window(size, (0, 0), size)
            return ResizedCrop(original, window, options.interpolation, is_flipped, box=box)
        least, drawing = _needed(options) or view.size, rng if crop == "random" else None
        if size and options.resize == 0 and np.any(np.less(view.size, size)):
            return self._padded(view.size, size, drawing, is_flipped)
        return self._crop(options, view, least, size, drawing, is_flipped)

    def _padded(
        self, shape: Pair, size: Pair, rng: np.random.Generator | None, is_flipped: bool
    ) -> Warp:
        """A crop that reaches beyond a small picture."""
        larger, smaller = (tuple(map(pick, shape, size)) for pick in (max, min))
        places: Any = (larger, smaller)
        offsets = self._on_grid(random_corner(rng, *places) if rng else centred(*places))
        top, left = np.where(np.less(shape, size), offsets, np.negative(offsets))
        matrix = np.array([[1, 0, left], [0, 1, top]], np.float64)
        matrix = warp.mirrored(matrix, size[1]) if is_flipped else matrix
        return Warp(matrix, size, self._options.background, is_flipped)


def _picture(options: ImageOptions) -> kinds.Picture:
    size = options.size or (None, None)
    planes = options.picture(size, sizing=(options.size, options.resize))
    if options.layout == "chw":
        return planes
    return msgspec.structs.replace(planes, shape=(*size, 3), layout="hwc", mean=())


def _needed(options: ImageOptions) -> Pair | None:
    """The size that the whole picture must cover."""
    if options.resize == 0:
        return None
    size, side = options.size, options.resize or 0
    if size and options.crop == "random_resized" and options.augment:
        # Even the smallest box must keep its detail.
        narrowest = min(options.crop_ratio[0], 1 / options.crop_ratio[1])
        side = math.ceil(max(size) / (narrowest * math.sqrt(options.crop_area[0])))
    least = (max(size[0], side), max(size[1], side)) if size else (side, side)
    return least if any(least) else None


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
