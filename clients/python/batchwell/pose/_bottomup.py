"""Decodes a bottom-up model's outputs: everybody in a sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.pose._arrays import read_output
from batchwell.pose._grouping import group
from batchwell.pose._peaks import find_peaks
from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput


@dataclass(frozen=True)
class Limits:
    min_joint_score: float
    min_limb_score: float
    max_people: int

    def __post_init__(self) -> None:
        for name in ("min_joint_score", "min_limb_score"):
            if not getattr(self, name) >= 0:
                raise InvalidInput(f"{name} is {getattr(self, name)}; give 0 or more")
        if not isinstance(self.max_people, int | np.integer) or self.max_people < 1:
            raise InvalidInput(f"max_people is {self.max_people}; give a whole number from 1")


def decode_people(outputs: Mapping[str, Any], meta: Mapping[str, Any], limits: Limits) -> Array:
    options, limbs = meta["options"], meta["skeleton"]["limbs"]
    joints, stride = len(meta["skeleton"]["joints"]), options["stride"]
    grid = meta["shapes"]["heatmaps"][1:]
    # The background's channel is not read, so a model may leave it out.
    heatmaps = read_output(outputs, "heatmaps", (joints + 1, *grid), (joints, *grid))[:, :joints]
    pafs = read_output(outputs, "pafs", (2 * len(limbs), *grid)) if limbs else heatmaps[:, :0]
    if len(pafs) != len(heatmaps):
        raise InvalidInput(
            f"'heatmaps' has {len(heatmaps)} samples and 'pafs' {len(pafs)}; give one batch's"
        )
    for key, maps in (("heatmaps", heatmaps), ("pafs", pafs)):
        if not np.isfinite(maps).all():
            raise InvalidInput(f"{key!r} holds NaN or infinity; check that the model is sound")

    keypoints = np.zeros((len(heatmaps), limits.max_people, joints, 3), np.float32)
    sigma = options["heatmap_sigma"] / stride
    for sample, maps, fields in zip(keypoints, heatmaps, pafs, strict=True):
        peaks = find_peaks(maps, sigma, limits.min_joint_score, limits.max_people)
        people = group(peaks, fields, limbs, limits.min_limb_score)[: limits.max_people]
        people[..., :2] = people[..., :2] * stride + (stride - 1) / 2
        sample[: len(people)] = np.where(people[..., 2:] > 0, people, 0)
    return keypoints
