"""Turns an unnormalised batch into titled pictures."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.preview.overlays import OVERLAYS, as_bgr

_LEAST_SIDE = 8
_CHANNELS = (1, 3)


def pictures(batch: Any, meta: dict[str, Any]) -> list[dict[str, Array]]:
    """For each sample, its BGR panels by title. Empty if nothing can be drawn."""
    if fields := meta.get("kinds"):
        has_picture = fields.get("image", {}).get("kind") == "picture" or "views" in fields
        count = (
            len(batch["views"][0] if "views" in fields else batch["image"]) if has_picture else 0
        )
        return [_panels(batch, number, meta) for number in range(count)]
    stacks = {name: stack for name, leaf in leaves(batch) if (stack := _images(leaf)) is not None}
    count = min(map(len, stacks.values()), default=0)
    return [{name: _bgr(each[number]) for name, each in stacks.items()} for number in range(count)]


def _panels(batch: dict[str, Any], number: int, meta: dict[str, Any]) -> dict[str, Array]:
    fields = {key: kind for key, kind in meta["kinds"].items() if key in batch}
    views = fields.pop("views", None)
    wanted = (*fields, "path", "caption", "soft_label")
    sample = {key: batch[key][number] for key in wanted if key in batch}
    if views:
        image, *others = (as_bgr(each[number], views["entries"][0]) for each in batch["views"])
        panels = {f"view {at}: {it.shape[0]}x{it.shape[1]}": it for at, it in enumerate(others, 1)}
    else:
        image, panels = as_bgr(sample["image"], fields.pop("image")), {}
    for name, draw in OVERLAYS.items():
        for key in (key for key, kind in fields.items() if kind["kind"] == name):
            panels[key.removesuffix("_x")] = draw(
                image, sample[key], fields[key], sample | {"meta": meta}
            )
    panels = {key: panel for key, panel in panels.items() if panel is not None}
    if "skeleton" in meta:  # the panel of its keypoints shows the picture
        return panels
    title = f"{image.shape[0]}x{image.shape[1]} {sample.get('path', '')}"
    lines = [title, sample.get("caption")]
    if (soft := sample.get("soft_label")) is not None:
        lines.append(", ".join(f"label {at}: {soft[at]:.2f}" for at in np.argsort(-soft)[:2]))
    return {"\n".join(filter(None, lines)): image, **panels}


def leaves(tree: Any, name: str = "batch") -> Iterator[tuple[str, Any]]:
    """Each array, number and list of strings, under the expression that reaches it."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from leaves(value, f"{name}[{key!r}]")
    elif isinstance(tree, list | tuple) and not all(isinstance(each, str) for each in tree):
        for number, value in enumerate(tree):
            yield from leaves(value, f"{name}[{number}]")
    else:
        yield name, tree


def _images(leaf: Any) -> Array | None:
    """As (B, H, W, C), if it has the shape of grey or colour images."""
    if not isinstance(leaf, np.ndarray) or leaf.ndim != 4 or leaf.dtype.kind == "c":
        return None
    stack = leaf.transpose(0, 2, 3, 1) if leaf.shape[1] in _CHANNELS else leaf
    return stack if stack.shape[3] in _CHANNELS and min(stack.shape[1:3]) >= _LEAST_SIDE else None


def _bgr(image: Array) -> Array:
    if image.dtype != np.uint8:  # how it was normalised is unknown, so it is stretched
        values = np.nan_to_num(image.astype(np.float64), posinf=0, neginf=0)
        image = ((values - values.min()) * 255 / (np.ptp(values) or 1)).round().astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(image[..., ::-1], (*image.shape[:2], 3)))
