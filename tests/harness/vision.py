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


def make_v2(name, **arguments):
    import_torchvision()
    from torchvision.transforms import v2

    return getattr(v2, name)(**arguments)
