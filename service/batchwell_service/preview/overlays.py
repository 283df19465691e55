"""Draws a field over its sample's picture. Each kind has a function here."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array

Described = dict[str, Any]
_GREEN, _RED, _YELLOW, _MAGENTA = (0, 255, 0), (0, 0, 255), (0, 255, 255), (255, 0, 255)
_NO_SKELETON: Described = {"limbs": [], "flip_pairs": []}
_MANY_JOINTS = 50


def as_bgr(image: Array, kind: Described) -> Array:
    pixels = image if kind["layout"] == "hwc" else image.transpose(1, 2, 0)
    return np.ascontiguousarray(pixels if kind["channel_order"] == "bgr" else pixels[..., ::-1])


def _enlarged(cells: Array, image: Array, kind: Described) -> Array:
    (x, y), offset = kind["step"], kind["offset"]
    transform = np.array([[x, 0, offset], [0, y, offset]], np.float64)
    return cv2.warpAffine(cells, transform, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


def _with_heat(image: Array, heat: Array) -> Array:
    colors = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_JET)
    colors = cv2.resize(colors, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return cv2.addWeighted(image, 0.55, colors, 0.45, 0)


def _keypoints(image: Array, poses: Array, kind: Described, sample: Described) -> Array:
    """Left joints are green and right ones red, so that a wrong flip shows."""
    canvas, skeleton = image.copy(), sample["meta"].get("skeleton") or _NO_SKELETON
    colors = dict.fromkeys(range(poses.shape[-2]), _YELLOW)
    for pair in skeleton["flip_pairs"]:
        left, right = sorted(pair, key=lambda joint: skeleton["joints"][joint].lower())
        colors |= {left: _GREEN, right: _RED}
    radius = 3 if len(colors) <= _MANY_JOINTS else 1
    for pose in poses if poses.ndim > 2 else [poses]:
        points = [
            tuple(point) for point in pose[:, :2].clip(-1e5, 1e5).round().astype(int).tolist()
        ]
        for start, end in skeleton["limbs"]:
            if pose[start, 2] and pose[end, 2]:
                cv2.line(canvas, points[start], points[end], (255, 255, 255), 1, cv2.LINE_AA)
        for joint in np.flatnonzero(pose[:, 2]):
            cv2.circle(canvas, points[joint], radius, colors[int(joint)], -1, cv2.LINE_AA)
    return canvas


def _heatmaps(image: Array, maps: Array, kind: Described, sample: Described) -> Array:
    cells = 1 - maps[-1] if kind["has_background"] else maps.max(axis=0)
    return _with_heat(image, _enlarged(cells, image, kind))


def _profiles(image: Array, across: Array, kind: Described, sample: Described) -> Array | None:
    """A joint's two profiles, multiplied, peak where it is."""
    if kind["axis"] != "x":
        return None
    down = next(
        sample[key] for key, each in sample["meta"]["kinds"].items() if each.get("axis") == "y"
    )
    cells = np.zeros((down.shape[1], across.shape[1]), np.float32)
    for pair in zip(down, across, strict=True):
        np.maximum(cells, np.outer(*pair), out=cells)
    return _with_heat(image, _enlarged(cells / max(cells.max(), 1e-12), image, kind))


def _vectors(image: Array, fields: Array, kind: Described, sample: Described) -> Array:
    """Hue shows the direction of each cell's longest vector, and brightness its length."""
    fields = fields if len(fields) else np.zeros((2, *fields.shape[1:]), np.float32)
    longest = np.hypot(fields[0::2], fields[1::2]).argmax(axis=0)[None]
    x, y = (np.take_along_axis(fields[axis::2], longest, 0)[0] for axis in (0, 1))
    hue = np.degrees(np.arctan2(y, x)) % 360 / 2
    hsv = np.dstack([hue, np.full_like(hue, 255), np.minimum(np.hypot(x, y), 1) * 255])
    colors = cv2.cvtColor(hsv.astype(np.uint8), cv2.COLOR_HSV2BGR)
    return cv2.addWeighted(image, 0.4, _enlarged(colors, image, kind), 0.6, 0)


def _weights(image: Array, weights: Array, kind: Described, sample: Described) -> Array | None:
    if weights.ndim != 2:
        return None
    opacity = 0.7 * (1 - _enlarged(weights, image, kind))
    mixed: Array = image + opacity[..., None] * (np.array(_MAGENTA) - image)
    return mixed.astype(np.uint8)


def _mask(image: Array, ids: Array, kind: Described, sample: Described) -> Array:
    """Steps of the golden ratio keep neighbouring ids apart."""
    return _with_heat(image, ids * 0.618 % 1)


def _depth(image: Array, depth: Array, kind: Described, sample: Described) -> Array:
    values = np.nan_to_num(depth.astype(np.float64), posinf=0, neginf=0)
    return _with_heat(image, (values - values.min()) / (np.ptp(values) or 1))


def _boxes(image: Array, boxes: Array, kind: Described, sample: Described) -> Array:
    canvas = image.copy()
    for left, top, right, bottom in boxes.round().astype(int).tolist():
        cv2.rectangle(canvas, (left, top), (right - 1, bottom - 1), _GREEN)
    return canvas


def _color_of(number: int) -> list[int]:
    hsv = np.array([[[number * 0.618 % 1 * 180, 220, 255]]], np.uint8)
    return list(map(int, cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[0, 0]))


def _object_boxes(image: Array, boxes: Array, kind: Described, sample: Described) -> Array:
    """Each class has a colour, and crowds are magenta. Lines must outlast the sheet's shrinking."""
    canvas, classes, zoom = image.copy(), sample["meta"]["classes"], max(image.shape) / 256
    objects = zip(
        boxes.round().astype(int).tolist(), sample["labels"], sample["iscrowd"], strict=True
    )
    for (left, top, right, bottom), label, is_crowd in objects:
        color, width = _MAGENTA if is_crowd else _color_of(label), max(round(zoom), 1)
        cv2.rectangle(canvas, (left, top), (right - 1, bottom - 1), color, width)
        name = f"{classes[label] if label < len(classes) else label}{' (crowd)' * bool(is_crowd)}"
        place, font = (left + width, top + round(10 * zoom)), cv2.FONT_HERSHEY_SIMPLEX
        text = name.encode(errors="replace").decode()
        cv2.putText(canvas, text, place, font, 0.36 * zoom, color, width, cv2.LINE_AA)
    return canvas


def _object_masks(image: Array, masks: Array, kind: Described, sample: Described) -> Array:
    """Each object has a colour, and small ones lie on top."""
    tinted = image // 2
    for number in np.argsort([-np.count_nonzero(mask) for mask in masks]):
        tinted[masks[number] > 0] = _color_of(number)
    return cv2.addWeighted(image, 0.4, tinted, 0.6, 0)


# In the order of their panels. A function gives None for a field that has no panel of its own.
OVERLAYS: dict[str, Callable[[Array, Array, Described, Described], Any]] = {
    "picture": lambda image, other, kind, sample: as_bgr(other, kind),
    "keypoints": _keypoints,
    "boxes": _boxes,
    "objectboxes": _object_boxes,
    "objectmasks": _object_masks,
    "mask": _mask,
    "depth": _depth,
    "heatmaps": _heatmaps,
    "profiles": _profiles,
    "vectors": _vectors,
    "weights": _weights,
}
