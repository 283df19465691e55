"""Affine maps. Coordinates name pixel centres: (0, 0) is the middle of the first pixel."""

import math

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample
from batchwell_service.data.imaging.picture import Picture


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


def warp_planes(
    picture: Picture,
    transform: Array,
    size: tuple[int, int],
    padding: tuple[int, int, int],
    antialias: bool = True,
) -> Array:
    """Bilinear. Below half size, where that would skip pixels, `antialias` averages them first."""
    from batchwell_service.data.imaging.warping import warp_into

    (a, b, c), (d, e, f) = transform.tolist()
    determinant = a * e - b * d
    if not (determinant and math.isfinite(determinant + c + f)):
        raise BadSample("its annotations give no usable crop")
    if antialias and (scale := math.sqrt(abs(determinant))) < 0.499:
        height, width = picture.shape
        smaller = (max(1, round(width * scale)), max(1, round(height * scale)))
        picture = Picture.of(cv2.resize(picture.whole(), smaller, interpolation=cv2.INTER_AREA))
        x, y = width / smaller[0], height / smaller[1]
        transform = transform @ np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])
        return warp_planes(picture, transform, size, padding, antialias=False)
    inverse = tuple(each / determinant for each in (e, -b, b * f - c * e, -d, a, c * d - a * f))
    (left, right), (top, bottom) = _reach(inverse[:3], size), _reach(inverse[3:], size)
    pixels = np.ascontiguousarray(picture.part((top, left, bottom, right)))
    result = np.empty((3, *size), np.uint8)
    warp_into(pixels.ctypes.data, 3 * picture.shape[1], picture.shape, inverse, padding, result)
    return result


def _reach(row: tuple[float, ...], size: tuple[int, int]) -> tuple[int, int]:
    """The range of the picture's pixels that a warp reads along one axis."""
    across, down, shift = row
    ends = across * (size[1] - 1), down * (size[0] - 1)
    low, high = (shift + pick(ends[0], 0) + pick(ends[1], 0) for pick in (min, max))
    return math.floor(low) - 1, math.floor(high) + 3


def planes(image: Array) -> Array:
    """(H, W, 3) to (3, H, W), several times quicker than numpy's transpose."""
    result = np.empty((3, *image.shape[:2]), np.uint8)
    cv2.split(image, list(result))
    return result
