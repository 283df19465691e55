"""Draws one sample's augmentation, and folds its geometry into a single affine map."""

from typing import NamedTuple

import numpy as np

from batchwell._wire.batch import Array
from batchwell_service.imaging import warp
from batchwell_service.recipes import draws
from batchwell_service.recipes.openpose.options import OpenPoseOptions
from batchwell_service.recipes.recoloring import HsvShift, draw_hsv_shift

_SIGMAS_IN_MAX_ROTATION = 3


class Augmentation(NamedTuple):
    transform: Array
    is_flipped: bool = False
    hsv_shift: HsvShift | None = None


def draw_augmentation(
    poses: Array, options: OpenPoseOptions, rng: np.random.Generator, can_flip: bool = True
) -> Augmentation:
    """Every draw is always made, so that changing one option leaves the others' values alone."""
    scale = draws.uniform(rng, *_scale_range(poses, options))
    turn = draws.truncated_normal(rng, _SIGMAS_IN_MAX_ROTATION) / _SIGMAS_IN_MAX_ROTATION
    person = poses[draws.integer(rng, 0, len(poses) - 1)]
    offset = [draws.uniform(rng, -options.max_offset, options.max_offset) for _ in "xy"]
    hsv_shift = draw_hsv_shift(options, rng)
    is_flipped = draws.chance(rng, options.flip_probability) and can_flip

    # The crop is centred on the person's box as it lies after scaling and turning.
    linear = warp.scaled_rotation(scale, turn * options.max_rotation)
    points = person[person[:, 2] > 0, :2] @ linear.T
    focus = (points.min(axis=0) + points.max(axis=0)) / 2 + offset
    height, width = options.size
    transform = np.column_stack([linear, np.array([width - 1, height - 1]) / 2 - focus])
    return Augmentation(
        warp.mirrored(transform, width) if is_flipped else transform,
        is_flipped,
        hsv_shift,
    )


def _scale_range(poses: Array, options: OpenPoseOptions) -> tuple[float, float]:
    """Shrinks no person's diagonal below min_box_size, and grows none past max_box_size."""
    points, is_labelled = poses[..., :2], poses[..., 2:] > 0
    sides = (
        np.max(points, axis=1, where=is_labelled, initial=-np.inf)
        - np.min(points, axis=1, where=is_labelled, initial=np.inf)
        + 1
    )
    diagonals = np.hypot(sides[:, 0], sides[:, 1])
    low = min(options.min_box_size / diagonals.min(), 1)
    high = max(options.max_box_size / diagonals.max(), 1)
    low, high = (min(max(end, options.min_scale), options.max_scale) for end in (low, high))
    return low, high
