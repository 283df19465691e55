"""The colour operations that several transforms share, as Pillow and torchvision define them."""

import functools
from statistics import NormalDist

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data import kinds
from batchwell_service.transforms.canvas import LEVELS, Canvas

_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _table(levels: Array) -> Array:
    return np.minimum(np.maximum(levels, 0), 255).astype(np.uint8)


def brightness(canvas: Canvas, factor: float) -> None:
    from batchwell_service.transforms.kernels.planes import scale_levels

    if canvas.has_tables:  # it costs nothing beside them, but alone a table is the slower way
        canvas.look_up(_table(LEVELS * factor))
    else:
        scale_levels(*canvas.flat(), float(factor), False)


def contrast(canvas: Canvas, factor: float) -> None:
    from batchwell_service.transforms.kernels.planes import scale_levels

    scale_levels(*canvas.flat(), float(factor), True)


def saturation(canvas: Canvas, factor: float) -> None:
    from batchwell_service.transforms.kernels.planes import blend_with_grey

    blend_with_grey(*canvas.flat(), float(factor))


def hue(canvas: Canvas, turns: float) -> None:
    from batchwell_service.transforms.kernels.planes import turn_hue

    turn_hue(*canvas.flat(), float(turns))


def sharpness(canvas: Canvas, factor: float) -> None:
    weights = _SMOOTH * (1 - factor)
    weights[1, 1] += factor

    def sharpen(plane: Array, into: Array) -> None:
        cv2.filter2D(plane, -1, weights, into)
        into[[0, -1]], into[:, [0, -1]] = plane[[0, -1]], plane[:, [0, -1]]

    canvas.filter(sharpen)


def solarize(canvas: Canvas, threshold: float) -> None:
    canvas.look_up(_table(np.where(LEVELS < threshold, LEVELS, 255 - LEVELS)))  # noqa: SIM300


def solarize_add(canvas: Canvas, amount: float) -> None:
    canvas.look_up(_table(np.where(LEVELS < 128, LEVELS + amount, LEVELS)))


def posterize(canvas: Canvas, bits: float) -> None:
    canvas.look_up(_table(LEVELS - LEVELS % 2 ** (8 - int(bits))))


def invert(canvas: Canvas, _: float = 0) -> None:
    solarize(canvas, 0)


def autocontrast(canvas: Canvas, _: float = 0) -> None:
    ranges = [cv2.minMaxLoc(plane)[:2] for plane in canvas.planes()]
    stretched = [
        (LEVELS - low) * 255 / (high - low) if high > low else LEVELS for low, high in ranges
    ]
    canvas.look_up(_table(np.array(stretched)))


def equalize(canvas: Canvas, _: float = 0) -> None:
    tables = []
    for counts in canvas.histograms():
        below = np.cumsum(counts) - counts
        step = below[np.flatnonzero(counts)[-1]] // 255
        tables.append((below + step // 2) // step if step else LEVELS)
    canvas.look_up(_table(np.array(tables)))


def warm_up() -> None:
    canvas = Canvas(np.zeros((3, 2, 2), np.uint8), kinds.Picture())
    saturation(canvas, 1)
    contrast(canvas, 1)
    hue(canvas, 0)


@functools.cache
def _quantiles() -> Array:
    values = np.array([NormalDist().inv_cdf((level + 0.5) / 256) for level in range(256)])
    return np.asarray(values / values.std())


def random_levels(seed: int, size: tuple[int, int]) -> Array:
    """(3, H, W), each level as likely as any other."""
    words = np.random.PCG64(seed).random_raw(-(-3 * size[0] * size[1] // 8))
    return np.ndarray((3, *size), np.uint8, words.astype("<u8", copy=False))


@functools.lru_cache(16)
def normal_levels(mean: float, sigma: float) -> Array:
    return _table(normal_table(mean, sigma))


def normal_table(mean: float, sigma: float) -> Array:
    """Looks `random_levels` up as normal numbers, many times quicker than they could be drawn."""
    return np.rint(mean + sigma * _quantiles()).astype(np.int16)
