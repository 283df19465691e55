"""Decodes a top-down model's outputs: one person a sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwell.pose._arrays import as_array, read_output
from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput

_SIGMAS_IN_REACH = 3  # a joint further outside the input has an empty target


def decode_person(outputs: Mapping[str, Any], meta: Mapping[str, Any]) -> Array:
    options = meta["options"]
    keys = ("simcc_x", "simcc_y") if options["target"] == "simcc" else ("heatmaps",)
    arrays = [read_output(outputs, key, meta["shapes"][key]) for key in keys]
    if options["target"] == "simcc":
        points = np.stack([labels.argmax(axis=2) for labels in arrays], axis=2)
        points = points / options["simcc_split_ratio"]
        scores = np.minimum(*(labels.max(axis=2) for labels in arrays))
    else:
        points, scores = _peaks(arrays[0], options, meta["sigma"][0])
    keypoints = np.concatenate([points, scores[..., None]], axis=2)
    return np.where(scores[..., None] > 0, keypoints, 0).astype(np.float32)


def guess_missing(keypoints: Any, meta: Mapping[str, Any]) -> Array:
    """Gives a place to each decoded joint whose score is 0, and leaves that score.

    COCO's metric wants a place for every joint. A labelled joint has an empty map only if it
    lies outside the input, and boxes mostly cut bodies off from below. So it is put under the
    joints that its limbs lead to, as far below the input as a target reaches.
    """
    if meta["recipe"] != "topdown":
        raise InvalidInput("guess_missing needs a topdown pipeline")
    guessed, options = as_array(keypoints).astype(np.float32), meta["options"]
    joints = len(meta["skeleton"]["joints"])
    if guessed.shape[1:] != (joints, 3):
        raise InvalidInput(f"keypoints has the shape {guessed.shape}; give (B, {joints}, 3)")
    is_linked = np.zeros((joints, joints), bool)
    for a, b in meta["skeleton"]["limbs"]:
        is_linked[a, b] = is_linked[b, a] = True
    is_found = guessed[:, None, :, 2] > 0
    anchors = is_linked & is_found
    anchors = np.where(anchors.any(axis=2, keepdims=True), anchors, is_found)
    x = np.where(anchors, guessed[:, None, :, 0], 0).sum(axis=2) / anchors.sum(axis=2).clip(1)
    cell = 1 / options["simcc_split_ratio"] if options["target"] == "simcc" else options["stride"]
    is_missing = ~is_found[:, 0] & is_found.any(axis=2)
    guessed[is_missing, 0] = x[is_missing]
    guessed[is_missing, 1] = options["size"][0] + _SIGMAS_IN_REACH * meta["sigma"][1] * cell
    return guessed


def _peaks(maps: Array, options: Mapping[str, Any], sigma: float) -> tuple[Array, Array]:
    batch, joints, rows, columns = maps.shape
    maps = maps.reshape(-1, rows, columns)
    y, x = np.divmod(maps.reshape(-1, rows * columns).argmax(axis=1), columns)
    scores, is_udp = maps.max(axis=(1, 2)), options["target"] == "udp"
    if is_udp:
        step = _udp_step(_log_blurred(maps, sigma, 1e-3, 50), x, y)
    elif options["unbiased"]:
        step = _dark_step(_log_blurred(maps, sigma, 1e-10, np.inf), x, y)
    else:
        step = _quarter_step(maps, x, y)
    height, width = options["size"]
    scale = (width - is_udp) / (columns - is_udp), (height - is_udp) / (rows - is_udp)
    points = (np.stack([x, y], axis=1) + step) * scale
    return points.reshape(batch, joints, 2), scores.reshape(batch, joints)


def _around(maps: Array, x: Array, y: Array) -> dict[tuple[int, int], Array]:
    """Each map's values near its peak, by their offset in x and y. The edge repeats."""
    each, (rows, columns) = np.arange(len(maps)), maps.shape[1:]
    return {
        (dx, dy): maps[each, np.clip(y + dy, 0, rows - 1), np.clip(x + dx, 0, columns - 1)]
        for dx in range(-2, 3)
        for dy in range(-2, 3)
    }


def _quarter_step(maps: Array, x: Array, y: Array) -> Array:
    """A quarter of a cell towards the higher neighbour."""
    at, (rows, columns) = _around(maps, x, y), maps.shape[1:]
    dx = (at[1, 0] - at[-1, 0]) * ((x > 1) & (x < columns - 1) & (y > 0))
    dy = (at[0, 1] - at[0, -1]) * ((y > 1) & (y < rows - 1) & (x > 0))
    step: Array = np.sign(np.stack([dx, dy], axis=1)) / 4
    return step


def _log_blurred(maps: Array, sigma: float, least: float, most: float) -> Array:
    """The blur's width suits the targets' sigma: 11 cells for 2, and 17 for 3."""
    reach = max(round(3 * sigma) - 1, 1)
    spread = 0.3 * (reach - 1) + 0.8

    def blur(cells: int) -> Array:
        distances = np.abs(np.arange(cells)[:, None] - np.arange(cells))
        return np.where(distances <= reach, np.exp(-0.5 * (distances / spread) ** 2), 0)

    blurred = blur(maps.shape[1]) @ maps @ blur(maps.shape[2])
    before, after = (each.max(axis=(1, 2), keepdims=True) for each in (maps, blurred))
    logs: Array = np.log(np.clip(blurred * before / np.where(after == 0, 1, after), least, most))
    return logs


def _dark_step(logs: Array, x: Array, y: Array) -> Array:
    at, (rows, columns) = _around(logs, x, y), logs.shape[1:]
    xx, yy = (at[2, 0] + at[-2, 0] - 2 * at[0, 0]) / 4, (at[0, 2] + at[0, -2] - 2 * at[0, 0]) / 4
    xy = (at[1, 1] - at[1, -1] - at[-1, 1] + at[-1, -1]) / 4
    is_inside = (x > 1) & (x < columns - 2) & (y > 1) & (y < rows - 2)
    return np.where(is_inside[:, None], _newton_step(at, xx, xy, yy), 0)


def _udp_step(logs: Array, x: Array, y: Array) -> Array:
    at, tiny = _around(logs, x, y), float(np.finfo(np.float32).eps)
    xx, yy = at[1, 0] + at[-1, 0] - 2 * at[0, 0], at[0, 1] + at[0, -1] - 2 * at[0, 0]
    xy = (at[1, 1] + at[-1, -1] - 2 * at[0, 0] - xx - yy) / 2
    return _newton_step(at, xx + tiny, xy, yy + tiny)


def _newton_step(at: dict[tuple[int, int], Array], xx: Array, xy: Array, yy: Array) -> Array:
    """To the top of the parabola that has these second derivatives."""
    dx, dy = (at[1, 0] - at[-1, 0]) / 2, (at[0, 1] - at[0, -1]) / 2
    determinant = xx * yy - xy * xy
    step: Array = np.stack([xy * dy - yy * dx, xy * dx - xx * dy], axis=1)
    return step / np.where(determinant == 0, np.inf, determinant)[:, None]
