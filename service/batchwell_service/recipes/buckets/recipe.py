"""The `buckets` recipe."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data import draws
from batchwell_service.data.imaging.picture import Picture
from batchwell_service.data.imaging.resize import Pair, Photo, Window, centred, covering, cut
from batchwell_service.data.imaging.saliency import salient_corner
from batchwell_service.recipes.base import Selection
from batchwell_service.recipes.buckets.layout import Layout
from batchwell_service.recipes.buckets.options import BucketsOptions
from batchwell_service.recipes.buckets.report import bucket_report
from batchwell_service.recipes.buckets.sizes import is_enlarged
from batchwell_service.recipes.photos import Chooser, Cut, PhotoRecipe, random_corner
from batchwell_service.sources.base import Source

_CONDITIONING = ("original_size", "crop_top_left", "target_size")


class BucketsRecipe(PhotoRecipe):
    options_type = BucketsOptions
    needs_image_sizes = True
    own_keys = PhotoRecipe.own_keys.union(_CONDITIONING)

    def __init__(self, options: BucketsOptions, source: Source) -> None:
        super().__init__(options, source)
        items = self._repeated_items()
        self._options, self._layout = options, Layout(self._sizes[items], options)
        self.selection = Selection(
            items,
            self._layout.buckets,
            signature=self._layout.signature(),
            grouping=self._layout.grouping(),
        )

    def make(self, row: int, rng: np.random.Generator) -> dict[str, Any]:
        return self.make_in_group(row, rng, int(self._layout.buckets[row]))

    def make_in_group(self, row: int, rng: np.random.Generator, group: int) -> dict[str, Any]:
        item, is_flipped = int(self.selection.items[row]), self._draw_flip(rng)
        height, width = self._layout.shapes[group].tolist()
        size, (tall, wide) = (height, width), self._layout.sizes[row].tolist()
        needed, options = covering((tall, wide), size), self._options
        if options.crop == "smart" or options.p_random_ratio:
            made = self._cut_decoded(self._load(item, needed, self._cache()), size, rng)
        else:
            made = self._cut(item, size, needed, size, self._chooser(rng))
        planes, original_size, (resized, (top, left), _) = made
        fields = self._fields(item, is_moved=True)
        return {
            "image": self._finished(planes, is_flipped),
            "fields": {**fields, "caption": self._caption(fields.get("caption") or "", rng)},
            "original_size": original_size,
            "crop_top_left": (top, resized[1] - width - left if is_flipped else left),
            "target_size": size,
        }

    def collate(self, samples: Sequence[dict[str, Any]], rows: Array, valid: Array) -> Any:
        return {
            **self._field_columns(samples),
            "image": self._normalized([sample["image"] for sample in samples]),
            **{key: np.array([each[key] for each in samples], np.int64) for key in _CONDITIONING},
            "index": rows,
            "valid": valid,
        }

    def meta(self) -> dict[str, Any]:
        return {
            "shapes": {"image": [3, None, None]},
            "buckets": self._layout.shapes.tolist(),
            "classes": self._images.classes(),
        }

    def report(self, batch_size: int, world_size: int) -> list[str]:
        ranks = world_size if self._options.same_shape else 1
        return bucket_report(self._layout, self._options, batch_size * ranks)

    def notices(self) -> list[str]:
        layout, step = self._layout, self._options.step
        cases = {"have no readable size, and will be bad samples": ~layout.is_known}
        if not self._options.upscale:
            fate = f"have a side under factor ({step}), and are enlarged to that despite upscale"
            cases[fate] = is_enlarged(layout.sizes, layout.shapes[layout.buckets])
        notices = []
        for fate, rows in cases.items():
            if len(items := np.unique(self.selection.items[rows])):
                example = self._source.name(int(items[0]))
                notices.append(f"{len(items)} pictures, such as {example!r}, {fate}")
        return notices

    def _chooser(self, rng: np.random.Generator) -> Chooser | None:
        is_random = self._options.crop == "random" and self._options.augment
        return functools.partial(random_corner, rng) if is_random else None

    def _cut_decoded(self, photo: Photo, size: Pair, rng: np.random.Generator) -> Cut:
        """For a crop that looks at the photo, or a size that was drawn: neither can be cached."""
        resized = covering(photo.size, size)
        if self._options.crop == "smart":
            photo = photo._replace(picture=Picture.of(photo.picture.whole()))
            corner = self._smart_corner(photo.picture.whole(), resized, size, rng)
        else:
            corner = (self._chooser(rng) or centred)(resized, size)
        window = Window(resized, corner, size)
        return Cut(cut(photo, window, self._options.interpolation), photo.size, window)

    def _smart_corner(
        self, pixels: Array, resized: Pair, size: Pair, rng: np.random.Generator
    ) -> Pair:
        options, corner = self._options, np.array(salient_corner(pixels, resized, size))
        if options.augment and draws.chance(rng, options.randomize_p):
            reach = options.randomize_q
            corner += [round(side * draws.uniform(rng, -reach, reach)) for side in resized]
        top, left = np.clip(corner, 0, np.subtract(resized, size)).tolist()
        return top, left

    def _caption(self, caption: str, rng: np.random.Generator) -> str:
        options = self._options
        if not options.augment:
            return caption
        if draws.chance(rng, options.caption_dropout):
            return ""
        if not options.shuffle_tags:
            return caption
        separator, kept = options.tag_separator, options.keep_tokens
        tags = [tag for part in caption.split(separator) if (tag := part.strip())]
        joint = ", " if separator == "," else separator
        return joint.join(tags[:kept] + draws.shuffled(rng, tags[kept:]))
