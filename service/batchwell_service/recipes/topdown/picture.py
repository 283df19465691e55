"""Draws a top-down sample's targets over its image."""

from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.preview.overlays import as_bgr, enlarged, with_heat, with_skeletons


def person_panels(batch: dict[str, Any], number: int, meta: dict[str, Any]) -> dict[str, Array]:
    image, target = as_bgr(batch["image"][number], meta), meta["options"]["target"]
    panels = {"keypoints": with_skeletons(image, batch["keypoints"][number, None], meta)}
    if target == "none":
        return panels
    if target == "simcc":  # a joint's two labels, multiplied, peak where it is
        cells = np.zeros((batch["simcc_y"].shape[2], batch["simcc_x"].shape[2]), np.float32)
        for down, across in zip(batch["simcc_y"][number], batch["simcc_x"][number], strict=True):
            np.maximum(cells, np.outer(down, across), out=cells)
        cells /= max(cells.max(), 1e-12)
    else:
        cells = batch["heatmaps"][number].max(axis=0)
    ends = int(target == "udp")
    x, y = ((image.shape[axis] - ends) / (cells.shape[axis] - ends) for axis in (1, 0))
    return panels | {target: with_heat(image, enlarged(cells, image, (x, y)))}
