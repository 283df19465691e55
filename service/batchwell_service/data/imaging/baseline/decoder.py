"""Decodes a part of a plain JPEG."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.imaging.baseline.layout import Layout
from batchwell_service.data.imaging.baseline.pixels import RUN
from batchwell_service.data.imaging.baseline.scan import read_scan
from batchwell_service.data.imaging.picture import Box


def decode_part(data: bytes, layout: Layout, box: Box) -> Array | None:
    """The whole picture's array, with at least `box` filled. None if it is damaged."""
    height, width, (tall, wide) = layout.height, layout.width, layout.sampling
    (top, bottom), (left, right) = _units(*box[::2], height, tall), _units(*box[1::2], width, wide)
    down, across = 8 * tall, 8 * wide
    filled = top * down, left * across, min(bottom * down, height), min(right * across, width)
    pixels = np.empty((height, width, 3), np.uint8)
    return pixels if read_scan(data, layout, (top, left, bottom, right), filled, pixels) else None


def _units(start: int, end: int, side: int, sampling: int) -> tuple[int, int]:
    """The range of units that holds these pixels, and the chroma beside them."""
    unit, margin = 8 * sampling, 2 * (sampling - 1)
    start = max(min(start - margin, side - RUN), 0)
    end = min(max(end + margin, start + RUN), side)
    return start // unit, -(-end // unit)
