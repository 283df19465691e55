"""The built-in transforms. A new one is a file here and a line in TRANSFORMS."""

from batchwell_service.transforms.base import Transform, TransformOptions

FUNCTION = "function"  # the type of an entry that names none
# By name, so that a process imports only what its pipelines use.
TRANSFORMS = {
    name: f"batchwell_service.transforms.{name}:{kind}"
    for name, kind in {
        "affine": "Affine",
        "color_jitter": "ColorJitter",
        FUNCTION: "Function",
        "gaussian_blur": "GaussianBlur",
        "grayscale": "Grayscale",
        "jpeg": "Jpeg",
        "library": "Library",
        "mixup_cutmix": "MixupCutmix",
        "noise": "Noise",
        "one_of": "OneOf",
        "rand_augment": "RandAugment",
        "random_erasing": "RandomErasing",
        "rotate90": "Rotate90",
        "solarize": "Solarize",
        "tokenize": "Tokenize",
        "trivial_augment": "TrivialAugment",
        "vflip": "Vflip",
    }.items()
}

__all__ = ["FUNCTION", "TRANSFORMS", "Transform", "TransformOptions"]
