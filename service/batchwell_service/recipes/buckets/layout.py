"""Every row's bucket, from the index alone."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data import draws
from batchwell_service.data.plan import Grouping
from batchwell_service.recipes.buckets.merging import Merger
from batchwell_service.recipes.buckets.options import BucketsOptions
from batchwell_service.recipes.buckets.sizes import menu_of, sort_into_buckets


class Layout:
    def __init__(self, sizes: Array, options: BucketsOptions) -> None:
        """`sizes` has a line for each row."""
        self._options, self._menu = options, menu_of(options)
        self._p_random_ratio = options.p_random_ratio if options.augment else 0.0
        self.sizes = sizes.astype(np.int64)
        self.is_known: Array = (sizes[:, 0] > 0) & (sizes[:, 1] > 0)
        if not self.is_known.any():
            raise InvalidInput("no picture's size can be read; check the source's paths and files")
        self.shapes, known = sort_into_buckets(self.sizes[self.is_known], self._menu, options)
        # Unreadable files become bad samples, and the fullest bucket has most rows to stand in.
        fullest = np.bincount(known).argmax()
        self.buckets = np.full(len(sizes), fullest, np.int32)
        self.buckets[self.is_known] = known
        self.sizes[~self.is_known] = self.shapes[fullest]

    def grouping(self) -> Grouping:
        return Grouping(self._options.leftovers, self._options.same_shape, self.regroup)

    def signature(self) -> str:
        """Whatever decides the steps, beside the rows' own buckets."""
        options = self._options
        is_merging, is_random = options.leftovers == "merge", self._p_random_ratio > 0
        return fingerprint(
            self.shapes.astype(np.int64),
            self.sizes,
            options.leftovers,
            options.same_shape,
            options.upscale,
            options.max_crop if is_merging else None,
            [self._p_random_ratio, self._menu.offers.tolist()] if is_random else None,
        )

    def regroup(self, rows: Array, batch: int, seed: int, epoch: int) -> Array:
        """The buckets of `rows` in one epoch."""
        options, sizes, buckets = self._options, self.sizes[rows], self.buckets[rows]
        if chance := self._p_random_ratio:
            numbers = draws.for_each_row(seed, epoch, len(rows))
            chosen = np.flatnonzero(numbers < chance)
            # Below `chance`, the same numbers are uniform again.
            count = len(self._menu.ratios)
            ratios = np.minimum(numbers[chosen] / chance * count, count - 1).astype(np.intp)
            drawn = self._menu.nearest_areas(sizes[chosen], ratios, options.upscale)
            buckets[chosen] = np.where(drawn < 0, buckets[chosen], drawn)
        if options.leftovers != "merge":
            return buckets
        return Merger(sizes, buckets, self.shapes, batch, options).merged()
