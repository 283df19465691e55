"""Imports torchvision even beside a CPU-only torch, for which its compiled operators don't load."""

import sys

_SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"


def import_torchvision():
    import importlib.metadata

    import torch

    builds = [
        importlib.metadata.version(name).endswith("+cpu") for name in ("torch", "torchvision")
    ]
    if builds == [True, False] and "torchvision" not in sys.modules:
        # Its Python parts, which are all that is used here, only need these to be declared.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", _SCHEMA)
    return importlib.import_module("torchvision")


def supply_detection_operators():
    """Without its compiled ones, torchvision has a `roi_align` in Python, but no `nms`."""
    torchvision = import_torchvision()

    def nms(boxes, scores, threshold):
        left, kept = scores.argsort(descending=True), []
        overlaps = torchvision.ops.box_iou(boxes, boxes) > threshold
        while len(left):
            kept.append(int(left[0]))
            left = left[1:][~overlaps[left[0], left[1:]]]
        return left.new_tensor(kept)

    if not torchvision.extension._has_ops():
        torchvision.ops.boxes.nms = nms


def make_v2(name, **arguments):
    import_torchvision()
    from torchvision.transforms import v2

    return getattr(v2, name)(**arguments)
