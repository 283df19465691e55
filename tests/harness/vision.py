"""Imports torchvision even beside a CPU-only torch, for which its compiled operators don't load."""

import subprocess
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


def run_script_with_torchvision(script, *arguments):
    """Returns the script's standard output."""
    start = (
        f"import runpy, sys; from {__name__} import import_torchvision; import_torchvision(); "
        "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", start, str(script), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
