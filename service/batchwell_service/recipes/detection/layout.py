"""Where photos lie in a sample: letterboxed, jittered, or in the quarters of a mosaic."""

from typing import NamedTuple

import numpy as np

from batchwell_service.data import draws
from batchwell_service.data.geometry import ResizedCrop
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.imaging.resize import Window
from batchwell_service.recipes.detection.options import DetectionOptions


class Area(NamedTuple):
    """The part of a sample that one photo may fill."""

    corner: Pair
    size: Pair
    # Along each axis, where a smaller photo lies: 0 at the start, 1 at the end, None anywhere.
    pull: tuple[int | None, int | None] = (None, None)


class Place(NamedTuple):
    crop: ResizedCrop
    corner: Pair  # of the crop, in the sample


def quarters(size: Pair, rng: np.random.Generator) -> list[Area]:
    """They meet at a point in the sample's middle half, and pull their photos towards it."""
    y, x = (draws.integer(rng, -(-side // 4), 3 * side // 4) for side in size)
    rows, columns = ((0, y, 1), (y, size[0] - y, 0)), ((0, x, 1), (x, size[1] - x, 0))
    return [
        Area((top, left), (height, width), (down, right))
        for top, height, down in rows
        for left, width, right in columns
    ]


def letterboxed(photo: Pair, options: DetectionOptions) -> Place:
    resized, size = _fitted(photo, options.size, 1), options.size
    crop = ResizedCrop(photo, Window(resized, (0, 0), resized), options.interpolation)
    return Place(crop, ((size[0] - resized[0]) // 2, (size[1] - resized[1]) // 2))


def jittered(
    photo: Pair, area: Area, options: DetectionOptions, may_flip: bool, rng: np.random.Generator
) -> Place:
    resized = _fitted(photo, options.size, draws.uniform(rng, *options.scale))
    is_flipped, spans = draws.chance(rng, 0.5) and may_flip, []
    for side, start, room, pull in zip(resized, *area, strict=True):
        shift = draws.integer(rng, 0, spare := abs(side - room))
        if side > room:
            spans.append((shift, room, start))
        else:
            spans.append((0, side, start + (shift if pull is None else pull * spare)))
    cut_at, size, corner = zip(*spans, strict=True)
    window = Window(resized, cut_at, size)
    return Place(ResizedCrop(photo, window, options.interpolation, is_flipped), corner)


def _fitted(photo: Pair, size: Pair, factor: float) -> Pair:
    scale = factor * min(size[0] / photo[0], size[1] / photo[1])
    return max(round(photo[0] * scale), 1), max(round(photo[1] * scale), 1)
