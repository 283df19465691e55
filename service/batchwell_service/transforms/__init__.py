"""The built-in transforms. A new one is a file here and a line in TRANSFORMS."""

from batchwell_service.transforms.base import Transform, TransformOptions

FUNCTION = "function"  # the type of an entry that names none
# By name, so that a process imports only what its pipelines use.
TRANSFORMS = {
    FUNCTION: "batchwell_service.transforms.function:Function",
    "grayscale": "batchwell_service.transforms.grayscale:Grayscale",
}

__all__ = ["FUNCTION", "TRANSFORMS", "Transform", "TransformOptions"]
