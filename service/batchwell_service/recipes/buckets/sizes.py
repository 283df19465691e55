"""Which buckets there are, and which one a picture belongs in. Sizes are (height, width)."""

import math
from typing import NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.recipes.buckets.options import MAX_SIDE, BucketsOptions

_DENSITIES = (256 * 256,)
_RATIOS = (1 / 1, 1 / 2, 3 / 4, 3 / 5, 4 / 5, 6 / 9, 9 / 16)
_COARSEST_GRID = 64
_CELLS_AT_A_TIME = 1 << 20


class Menu(NamedTuple):
    """The buckets that the options give."""

    shapes: Array  # (K, 2)
    ratios: Array  # (R,) width over height
    offers: Array  # (R, D): each ratio's buckets, one a density

    def nearest_ratios(self, sizes: Array) -> Array:
        """A tie goes to the ratio that is listed first."""
        distinct, places = np.unique(sizes[:, 1] / sizes[:, 0], return_inverse=True)
        chunks = np.array_split(distinct, 1 + len(distinct) * len(self.ratios) // _CELLS_AT_A_TIME)
        nearest = [np.abs(chunk[:, None] - self.ratios).argmin(1) for chunk in chunks]
        chosen: Array = np.concatenate(nearest)[places]
        return chosen

    def nearest_areas(self, sizes: Array, ratios: Array, upscale: bool) -> Array:
        """Each picture's bucket of its ratio, or -1 if each would need a forbidden enlargement."""
        best, least = np.full(len(sizes), -1), np.full(len(sizes), np.inf)
        heights, widths = sizes.T
        for offers in self.offers.T:
            tall, wide = (sides[ratios] for sides in self.shapes[offers].T)
            gaps = np.abs(heights * widths - tall * wide)
            wins = (gaps < least) & (upscale | ((heights >= tall) & (widths >= wide)))
            best, least = np.where(wins, offers[ratios], best), np.where(wins, gaps, least)
        return best


def menu_of(options: BucketsOptions) -> Menu:
    if options.buckets or options.resolution:
        by_ratio: dict[float, list[Pair]] = {}
        for size in options.buckets or _within_resolution(options):
            by_ratio.setdefault(size[1] / size[0], []).append(size)
    else:
        ratios = list(options.ratios or _RATIOS)
        ratios += [1 / ratio for ratio in ratios if options.reverse_list]
        densities = options.density or _DENSITIES
        by_ratio = {r: [_of_density(each, r, options.step) for each in densities] for r in ratios}
    numbers: dict[Pair, int] = {}
    offers = [[numbers.setdefault(size, len(numbers)) for size in row] for row in by_ratio.values()]
    most = max(map(len, offers))
    filled = [row + row[-1:] * (most - len(row)) for row in offers]
    return Menu(np.array(list(numbers)), np.array(list(by_ratio)), np.array(filled))


def _of_density(density: int, ratio: float, step: int) -> Pair:
    height, width = (int(area**0.5 // step) * step for area in (density / ratio, density * ratio))
    if not 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
        raise InvalidInput(
            f"density {density} at ratio {ratio:.3g} gives a bucket of {height}x{width}, but a "
            f"side is from {step} to {MAX_SIDE}; a density counts pixels: 512x512 is 262144"
        )
    return height, width


def _within_resolution(options: BucketsOptions) -> list[Pair]:
    """As kohya's scripts make them: for each width, the greatest height within the area."""
    assert options.resolution
    area, step = math.prod(options.resolution), options.step
    square = math.isqrt(area) // step * step
    least = options.min_side or min(256, square // 2)
    most = options.max_side or min(2 * max(options.resolution), MAX_SIDE)
    if not square or not least <= square <= most:
        raise InvalidInput(
            f"resolution gives a square of side {square} at factor {step}; it must lie from "
            f"min_side ({max(least, 1)}) to max_side ({most})"
        )
    least, most = max(least // step, 1) * step, most // step * step
    sizes = {(square, square)}
    for width in range(least, most + 1, step):
        if (height := min(most, area // width // step * step)) >= least:
            sizes |= {(height, width), (width, height)}
    return sorted(sizes, key=lambda size: size[::-1])


def sort_into_buckets(sizes: Array, menu: Menu, options: BucketsOptions) -> tuple[Array, Array]:
    """The menu's shapes, then those of pictures too small for it; and each picture's bucket."""
    ratios = menu.nearest_ratios(sizes)
    buckets = menu.nearest_areas(sizes, ratios, options.upscale)
    small = np.flatnonzero(buckets < 0)
    if not len(small):
        return menu.shapes, buckets
    # These keep their own size, rounded down, within the area of their ratio's least bucket.
    allowed = menu.shapes.prod(1)[menu.offers].min(1)[ratios[small]]
    own = sizes[small] * np.minimum(np.sqrt(allowed / sizes[small].prod(1)), 1)[:, None]
    own = _rounded_sides(options.step)[np.minimum((own + 1e-6).astype(np.intp), MAX_SIDE)]
    codes, places = np.unique(own @ (MAX_SIDE + 1, 1), return_inverse=True)
    numbers = {(height, width): at for at, (height, width) in enumerate(menu.shapes.tolist())}
    found = [
        numbers.setdefault(divmod(code, MAX_SIDE + 1), len(numbers)) for code in codes.tolist()
    ]
    buckets[small] = np.array(found)[places]
    return np.array(list(numbers)), buckets


def _rounded_sides(step: int) -> Array:
    """Each side, rounded down to a multiple of `step`, but never to 0.

    Longer sides take a coarser grid, or nearly every picture would have a bucket to itself.
    """
    sides, grids = np.arange(MAX_SIDE + 1), np.full(MAX_SIDE + 1, step)
    while (step := 2 * step) <= _COARSEST_GRID:
        grids[sides >= 4 * step] = step
    rounded: Array = np.maximum(sides // grids, 1) * grids
    return rounded


def cropped_share(sizes: Array, shapes: Array) -> Array:
    """How much of a picture is lost when it is resized to cover a shape. Both broadcast."""
    stretch = (sizes[..., 1] * shapes[..., 0]) / (sizes[..., 0] * shapes[..., 1])
    share: Array = 1 - np.minimum(stretch, 1 / stretch)
    return share


def is_enlarged(sizes: Array, shapes: Array) -> Array:
    enlarged: Array = (sizes[..., 0] < shapes[..., 0]) | (sizes[..., 1] < shapes[..., 1])
    return enlarged
