"""Encodes one person's keypoints as mmpose's codecs do."""

import math
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data import kinds
from batchwell_service.recipes.topdown.options import TopDownOptions


class Encoder:
    def __init__(self, options: TopDownOptions, joints: int) -> None:
        self._options = options
        self.field_kinds: dict[str, Any] = {}
        if options.target == "simcc":
            step = (1 / options.simcc_split_ratio,) * 2
            self.field_kinds = {
                f"simcc_{axis}": kinds.Profiles(
                    shape=(joints, bins), axis=axis, step=step, is_sparse=True
                )
                for axis, bins in zip("xy", options.bins[::-1], strict=True)
            }
        elif options.target != "none":
            ends = int(options.target == "udp")  # it aligns the first and last cells' centres
            pixels, cells = (np.array(each[::-1]) - ends for each in (options.size, options.grid))
            self._pixels_per_cell = (pixels / cells).astype(np.float32)
            step, shape = tuple((pixels / cells).tolist()), (joints, *options.grid)
            self.field_kinds = {"heatmaps": kinds.Heatmaps(shape=shape, step=step, is_sparse=True)}

    def encode(self, keypoints: Array) -> dict[str, Array]:
        """`keypoints` is float32 (K, 3), in the input's pixels."""
        from batchwell_service.recipes.topdown import kernels

        options, weights = self._options, (keypoints[:, 2] > 0).astype(np.float32)
        targets = {key: np.zeros(kind.shape, np.float32) for key, kind in self.field_kinds.items()}
        if options.target == "simcc":
            bins = np.rint(keypoints[:, :2] * options.simcc_split_ratio).astype(np.float64)
            across, down = targets.values()
            if options.simcc_smoothing == "standard":
                _one_hot(bins, weights, (across, down), options.label_smoothing)
            else:
                kernels.simcc(bins, weights, across, down, *options.sigmas)
                if options.simcc_normalize:
                    across /= options.sigmas[0] * math.sqrt(math.tau)
                    down /= options.sigmas[1] * math.sqrt(math.tau)
        elif targets:
            points = (keypoints[:, :2] / self._pixels_per_cell).astype(np.float64)
            is_exact, sigma = options.target == "udp", options.sigmas[0]
            kernels.heatmaps(
                points, weights, targets["heatmaps"], sigma, is_exact, not options.unbiased
            )
        return {**targets, "keypoint_weights": weights}


def _one_hot(bins: Array, weights: Array, axes: tuple[Array, Array], smoothing: float) -> None:
    weights *= ((bins >= 0) & (bins < [labels.shape[1] for labels in axes])).all(axis=1)
    joints = np.flatnonzero(weights)
    for labels, places in zip(axes, bins[joints].T.astype(int), strict=True):
        labels[joints] = smoothing / (labels.shape[1] - 1)
        labels[joints, places] = 1 - smoothing
