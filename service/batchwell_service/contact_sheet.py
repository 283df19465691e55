"""Lays a batch's pictures out on one sheet."""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from batchwell._errors import InvalidInput
from batchwell._wire.batch import Array
from batchwell_service.recipes import RECIPES, Recipe
from batchwell_service.registry import find_type

_PANEL_SIDE, _CAPTION_HEIGHT, _GAP, _PANELS_PER_LINE = 256, 18, 4, 8
_PAPER = 32


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InvalidInput(f"--output is {path}; end it in .png, .jpg or .webp")
    if not path.absolute().parent.is_dir():
        raise InvalidInput(f"the folder {path.parent} does not exist; choose another --output")


def write_contact_sheet(batch: Any, meta: dict[str, Any], path: Path) -> None:
    samples = []
    if meta["recipe"] in RECIPES:  # never a class that a gateway names
        recipe, _ = find_type(meta["recipe"], RECIPES, Recipe, Path(), "preview")
        samples = [recipe.picture(batch, number, meta) for number in range(len(batch["index"]))]
    if not samples or not samples[0]:
        raise InvalidInput(f"the recipe {meta['recipe']!r} makes nothing that can be drawn")
    tiles = [
        _tile(panel, f"row {row}: {title}")
        for row, panels in zip(batch["index"], samples, strict=True)
        for title, panel in panels.items()
    ]
    per_line = min(len(tiles), max(_PANELS_PER_LINE // len(samples[0]), 1) * len(samples[0]))
    tiles += [np.full_like(tiles[0], _PAPER)] * (-len(tiles) % per_line)
    lines = [np.hstack(tiles[at : at + per_line]) for at in range(0, len(tiles), per_line)]
    try:
        path.write_bytes(cv2.imencode(path.suffix.lower(), np.vstack(lines))[1].tobytes())
    except OSError as error:
        raise InvalidInput(
            f"cannot write {path}: {error.strerror}; choose another --output"
        ) from None


def _tile(panel: Array, caption: str) -> Array:
    scale = _PANEL_SIDE / max(panel.shape[:2])
    height, width = (min(math.ceil(side * scale), _PANEL_SIDE) for side in panel.shape[:2])
    tile = np.full((_CAPTION_HEIGHT + _PANEL_SIDE + _GAP, _PANEL_SIDE + _GAP, 3), _PAPER, np.uint8)
    shrunk = cv2.resize(panel, (width, height), interpolation=cv2.INTER_AREA)
    tile[_CAPTION_HEIGHT : _CAPTION_HEIGHT + height, :width] = shrunk
    cv2.putText(tile, caption, (2, 13), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (230,) * 3, 1, cv2.LINE_AA)
    return tile
