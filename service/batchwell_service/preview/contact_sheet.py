"""Lays a batch's pictures out on one sheet."""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.preview.panels import pictures

_PANEL_SIDE, _LINE_HEIGHT, _GAP, _PANELS_PER_LINE = 256, 18, 4, 8
_PAPER, _MAX_TITLE_LINES = 32, 3
_FONT, _FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.42


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InvalidInput(f"--output is {path}; end it in .png, .jpg or .webp")
    if not path.absolute().parent.is_dir():
        raise InvalidInput(f"the folder {path.parent} does not exist; choose another --output")


def write_contact_sheet(
    batch: Any, meta: dict[str, Any], path: Path, rows: Array | None = None
) -> None:
    """`rows` titles a user's own samples, whose batches don't hold them."""
    samples = pictures(batch, meta)
    if not samples:
        raise InvalidInput(f"a batch of the recipe {meta['recipe']!r} holds no image to draw")
    if rows is None and "kinds" in meta:
        rows = batch.get("index")
    labels = [""] * len(samples) if rows is None else [f"row {row}: " for row in rows]
    titled = [
        (panel, f"{label}{title}".split("\n")[:_MAX_TITLE_LINES])
        for label, panels in zip(labels, samples, strict=False)
        for title, panel in panels.items()
    ]
    header = _LINE_HEIGHT * max(len(title) for _, title in titled)
    tiles = [_tile(panel, title, header) for panel, title in titled]
    per_line = min(len(tiles), max(_PANELS_PER_LINE // len(samples[0]), 1) * len(samples[0]))
    tiles += [np.full_like(tiles[0], _PAPER)] * (-len(tiles) % per_line)
    lines = [np.hstack(tiles[at : at + per_line]) for at in range(0, len(tiles), per_line)]
    try:
        path.write_bytes(cv2.imencode(path.suffix.lower(), np.vstack(lines))[1].tobytes())
    except OSError as error:
        raise InvalidInput(
            f"cannot write {path}: {error.strerror}; choose another --output"
        ) from None


def _fitted(text: str) -> str:
    """A cut is marked."""
    shown = text
    while cv2.getTextSize(shown, _FONT, _FONT_SCALE, 1)[0][0] > _PANEL_SIDE - _GAP:
        text = text[:-1]
        shown = f"{text}..."
    return shown


def _tile(panel: Array, title: list[str], header: int) -> Array:
    scale = _PANEL_SIDE / max(panel.shape[:2])
    height, width = (min(math.ceil(side * scale), _PANEL_SIDE) for side in panel.shape[:2])
    tile = np.full((header + _PANEL_SIDE + _GAP, _PANEL_SIDE + _GAP, 3), _PAPER, np.uint8)
    shrunk = cv2.resize(panel, (width, height), interpolation=cv2.INTER_AREA)
    tile[header : header + height, :width] = shrunk
    for number, line in enumerate(title):
        text = _fitted(line[:100].encode(errors="replace").decode())  # names need not be UTF-8
        place, ink = (2, 13 + number * _LINE_HEIGHT), (230,) * 3
        cv2.putText(tile[:, :-_GAP], text, place, _FONT, _FONT_SCALE, ink, 1, cv2.LINE_AA)
    return tile
