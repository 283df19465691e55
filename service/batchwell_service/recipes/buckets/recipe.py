"""The `buckets` recipe."""

from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data import draws, kinds
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.imaging.resize import Window, covering
from batchwell_service.data.imaging.saliency import salient_corner
from batchwell_service.data.items import View
from batchwell_service.recipes.buckets.layout import Layout
from batchwell_service.recipes.buckets.options import BucketsOptions
from batchwell_service.recipes.buckets.report import bucket_report
from batchwell_service.recipes.buckets.sizes import is_enlarged
from batchwell_service.recipes.photos import PICTURES, PhotoRecipe
from batchwell_service.sources.base import Source

_CONDITIONING = ("original_size", "crop_top_left", "target_size")


class BucketsRecipe(PhotoRecipe):
    options_type = BucketsOptions
    source_needs = PICTURES._replace(columns=["size"])
    needs_captions = True

    def __init__(self, options: BucketsOptions, source: Source) -> None:
        if doubt := source.set_facts().get("caption_doubt"):
            raise InvalidInput(doubt)
        super().__init__(options, source, options.picture((None, None)))
        layout = Layout(np.asarray(source.index_columns["size"])[self.selection.items], options)
        self._options, self._layout = options, layout
        self._refuse_off_grid(layout.shapes)
        self.selection = self.selection.grouped(
            layout.buckets, layout.grouping(), layout.signature()
        )
        pairs = dict.fromkeys(_CONDITIONING, kinds.Array(dtype="int64"))
        self.field_kinds = {**self.field_kinds, **pairs}

    def make(self, row: int, rng: np.random.Generator, group: int | None = None) -> dict[str, Any]:
        options, layout = self._options, self._layout
        number, is_flipped = int(self.selection.items[row]), self._draw_flip(options, rng)
        size = tuple(layout.shapes[layout.buckets[row] if group is None else group].tolist())
        item, scanned = self._read(number, rng), tuple(layout.sizes[row].tolist())
        needed = covering(scanned, size)
        # A crop that looks at the photo, or a size that was drawn, is of no use a second time.
        view = self._view(item, needed, options.crop == "smart" or bool(options.p_random_ratio))
        if not self._source.is_cacheable and layout.is_known[row] and view.size != scanned:
            raise InvalidInput(  # it would be cropped to another picture's bucket
                f"the image of {self._source.name(number)} has the height and width {view.size}, "
                f"and had {scanned} in the scan or in sizes(); list the samples in one order "
                "everywhere (sort sets and folder listings), and keep each image's size fixed"
            )
        is_random = options.crop == "random" and options.augment
        geometry = self._crop(options, view, size, size, rng if is_random else None, is_flipped)
        if options.crop == "smart":
            geometry.window = self._smart_window(view, geometry.window.resized, size, rng)
        sample = self._sample(number, item, view, geometry)
        sample["fields"]["caption"] = self._caption(item.get("caption") or "", rng)
        resized, (top, left), _ = geometry.window
        return sample | {
            "original_size": view.size,
            "crop_top_left": (top, resized[1] - size[1] - left if is_flipped else left),
            "target_size": size,
        }

    def meta(self) -> dict[str, Any]:
        return {"buckets": self._layout.shapes.tolist(), **super().meta()}

    def report(self, batch_size: int, world_size: int, rows: Array) -> list[str]:
        ranks = world_size if self._options.same_shape else 1
        return bucket_report(self._layout, self._options, batch_size * ranks, rows)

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

    def _smart_window(
        self, view: View, resized: Pair, size: Pair, rng: np.random.Generator
    ) -> Window:
        options, corner = self._options, np.array(salient_corner(view.whole(), resized, size))
        if options.augment and draws.chance(rng, options.randomize_p):
            reach = options.randomize_q
            corner += [round(side * draws.uniform(rng, -reach, reach)) for side in resized]
        top, left = np.clip(corner, 0, np.subtract(resized, size)).tolist()
        return Window(resized, self._on_grid((top, left)), size)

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
