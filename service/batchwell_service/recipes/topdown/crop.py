"""Chooses the part of the photo that a sample shows, as one affine map."""

import math
from typing import NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data import draws
from batchwell_service.recipes.topdown.options import TopDownOptions

_MIN_UPPER_JOINTS, _MIN_LOWER_JOINTS = 2, 3


class Crop(NamedTuple):
    x: float  # of its centre
    y: float
    width: float
    height: float
    degrees: float = 0
    is_flipped: bool = False


class Halves(NamedTuple):
    upper: list[int]
    lower: list[int]


def padded_box(box: list[float], photo: tuple[int, ...] | None, options: TopDownOptions) -> Crop:
    """The box is first cut to the `photo`'s shape, if that is given."""
    left, top, right, bottom = box[0], box[1], box[0] + box[2], box[1] + box[3]
    if photo:
        left, right = (min(max(x, 0), photo[1] - 1) for x in (left, right))
        top, bottom = (min(max(y, 0), photo[0] - 1) for y in (top, bottom))
    sides = _padded(right - left, bottom - top, options.box_padding, options)
    return Crop((left + right) / 2, (top + bottom) / 2, *sides)


def augmented(
    crop: Crop,
    pose: Array,
    halves: Halves,
    can_flip: bool,
    options: TopDownOptions,
    rng: np.random.Generator,
) -> Crop:
    """Every draw is always made, so that changing one option leaves the others' values alone."""
    is_flipped = draws.chance(rng, options.flip_probability) and can_flip
    is_halved = draws.chance(rng, options.half_body_probability)
    prefers_upper = draws.chance(rng, options.upper_body_probability)
    dx, dy, growth, turn = (draws.truncated_normal(rng, 1) for _ in range(4))
    shift = options.max_shift * draws.chance(rng, options.shift_probability)
    middle = (options.max_scale + options.min_scale) / 2
    is_scaled = draws.chance(rng, options.scale_probability)
    scale = middle + growth * (options.max_scale - middle) if is_scaled else 1
    degrees = turn * options.max_rotation * draws.chance(rng, options.rotation_probability)
    if is_halved:
        crop = _half_body(pose.tolist(), halves, prefers_upper, options) or crop
    x, y = crop.x + dx * shift * crop.width, crop.y + dy * shift * crop.height
    return Crop(x, y, crop.width * scale, crop.height * scale, degrees, is_flipped)


def transform_of(crop: Crop, options: TopDownOptions) -> Array:
    """From the photo to the input. The crop grows to the input's aspect ratio."""
    height, width = options.size
    wide = max(crop.width, crop.height * width / height)
    high = wide * height / width
    if options.target == "udp":  # it measures between pixels' centres, and turns the other way
        height, width, angle = height - 1, width - 1, math.radians(-crop.degrees)
    else:
        angle = math.radians(crop.degrees)
    cos, sin, sign = math.cos(angle), math.sin(angle), -1 if crop.is_flipped else 1
    a, b = sign * cos * width / wide, sin * width / wide
    c, d = sign * -sin * height / high, cos * height / high
    return np.array(
        [[a, b, width / 2 - a * crop.x - b * crop.y], [c, d, height / 2 - c * crop.x - d * crop.y]]
    )


def _half_body(
    pose: list[list[float]], halves: Halves, prefers_upper: bool, options: TopDownOptions
) -> Crop | None:
    if sum(joint[2] > 0 for joint in pose) < options.half_body_min_keypoints:
        return None
    upper, lower = ([pose[at] for at in half if pose[at][2] > 0] for half in halves)
    has_upper, has_lower = len(upper) >= _MIN_UPPER_JOINTS, len(lower) >= _MIN_LOWER_JOINTS
    if not has_upper and not has_lower:
        return None
    xs, ys, _ = zip(
        *(upper if has_upper and (prefers_upper or not has_lower) else lower), strict=True
    )
    sides = _padded(max(xs) - min(xs), max(ys) - min(ys), options.half_body_padding, options)
    return Crop(sum(xs) / len(xs), sum(ys) / len(ys), *sides)


def _padded(
    width: float, height: float, padding: float, options: TopDownOptions
) -> tuple[float, float]:
    return max(width, options.min_box_size) * padding, max(height, options.min_box_size) * padding
