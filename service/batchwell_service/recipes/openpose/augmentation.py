"""Draws one sample's augmentation, and folds its geometry into a single affine map."""

import math

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data import draws
from batchwell_service.data.geometry import Warp
from batchwell_service.data.imaging import warp
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.recipes.openpose.options import OpenPoseOptions
from batchwell_service.recipes.pose import Shift, draw_shift

_SIGMAS_IN_MAX_ROTATION = 3


def draw_augmentation(
    poses: Array, shape: Pair, options: OpenPoseOptions, rng: np.random.Generator, can_flip: bool
) -> tuple[Warp, Shift | None]:
    """Every draw is always made, so that changing one option leaves the others' values alone."""
    # A photo has few people, so plain numbers are quicker here than arrays.
    people = [[(x, y) for x, y, visibility in pose if visibility > 0] for pose in poses.tolist()]
    if not people:  # the whole photo stands in
        people = [[(0, 0), (shape[1] - 1, shape[0] - 1)]]
    scale = draws.uniform(rng, *_scale_range(people, options))
    turn = draws.truncated_normal(rng, _SIGMAS_IN_MAX_ROTATION) / _SIGMAS_IN_MAX_ROTATION
    person = people[draws.integer(rng, 0, len(people) - 1)]
    offset = [draws.uniform(rng, -options.max_offset, options.max_offset) for _ in "xy"]
    hsv_shift = draw_shift(options, rng)
    is_flipped = draws.chance(rng, options.flip_probability) and can_flip

    # The crop is centred on the person's box as it lies after scaling and turning.
    height, width = options.size
    rows = []
    linear = warp.scaled_rotation(scale, turn * options.max_rotation).tolist()
    for (a, b), shift, side in zip(linear, offset, (width, height), strict=True):
        along = [a * x + b * y for x, y in person]
        rows.append((a, b, (side - 1) / 2 - ((min(along) + max(along)) / 2 + shift)))
    matrix = warp.mirrored(np.array(rows), width) if is_flipped else np.array(rows)
    return Warp(matrix, options.size, options.padding, is_flipped), hsv_shift


def _scale_range(
    people: list[list[tuple[float, float]]], options: OpenPoseOptions
) -> tuple[float, float]:
    """Shrinks no person's diagonal below min_box_size, and grows none past max_box_size."""
    diagonals = [
        math.hypot(*(max(values) - min(values) + 1 for values in zip(*person, strict=True)))
        for person in people
    ]
    low = min(options.min_box_size / min(diagonals), 1)
    high = max(options.max_box_size / max(diagonals), 1)
    low, high = (min(max(end, options.min_scale), options.max_scale) for end in (low, high))
    return low, high
