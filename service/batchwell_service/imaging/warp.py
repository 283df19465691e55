"""Affine maps. Coordinates name pixel centres: (0, 0) is the middle of the first pixel."""

import math

import cv2
import numpy as np

from batchwell._wire.batch import Array


def scaled_rotation(scale: float, degrees: float) -> Array:
    """A 2x2 matrix; positive angles turn the picture anticlockwise."""
    cos, sin = (scale * turn(math.radians(degrees)) for turn in (math.cos, math.sin))
    return np.array([[cos, sin], [-sin, cos]])


def apply(transform: Array, points: Array) -> Array:
    mapped: Array = points @ transform[:, :2].T + transform[:, 2]
    return mapped


def mirrored(transform: Array, width: int) -> Array:
    flipped = transform.copy()
    flipped[0] = -flipped[0]
    flipped[0, 2] += width - 1
    return flipped


def fit_inside(source: tuple[int, ...], size: tuple[int, int]) -> Array:
    """Scales a whole (height, width) picture into `size`, undistorted and centred."""
    scale = min(size[0] / source[0], size[1] / source[1])
    x, y = ((size[axis] - 1 - scale * (source[axis] - 1)) / 2 for axis in (1, 0))
    return np.array([[scale, 0, x], [0, scale, y]])


def warp_image(
    image: Array,
    transform: Array,
    size: tuple[int, int],
    padding: tuple[int, int, int],
    antialias: bool = True,
) -> Array:
    """Bilinear. Below half size, where that would skip pixels, `antialias` averages them first."""
    scale = math.sqrt(abs(transform[0, 0] * transform[1, 1] - transform[0, 1] * transform[1, 0]))
    if antialias and scale < 0.499:
        height, width = image.shape[:2]
        smaller = (max(1, round(width * scale)), max(1, round(height * scale)))
        image = cv2.resize(image, smaller, interpolation=cv2.INTER_AREA)
        x, y = width / smaller[0], height / smaller[1]
        transform = transform @ np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])
    return cv2.warpAffine(image, transform, size[::-1], flags=cv2.INTER_LINEAR, borderValue=padding)


def planes(image: Array) -> Array:
    """(H, W, 3) to (3, H, W), several times quicker than numpy's transpose."""
    result = np.empty((3, *image.shape[:2]), np.uint8)
    cv2.split(image, list(result))
    return result
