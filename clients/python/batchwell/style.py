"""Helpers for neural style transfer. They need torch; those that read or write files, Pillow.

Images are RGB, channels first, and normalised with ImageNet's statistics.
"""

import importlib
import os
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from batchwell.wire.batch import Array
from batchwell.wire.errors import Error, InvalidInput

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "count_parameters",
    "gram_matrix",
    "load_image",
    "save_image",
    "show_image",
    "to_uint8",
    "total_variation",
]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# Of a PNG: the first column and row, and the steps between them.
_INTERLACED_PASSES = [
    *((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4)),
    *((0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)),
]


def load_image(
    path: str | os.PathLike[str], size: int | tuple[int, int] | None = None, batch_size: int = 1
) -> torch.Tensor:
    """One picture, upright and over white, as float32 (batch_size, 3, H, W).

    `size` is a width, which keeps the proportions, or (width, height) as in Pillow.
    """
    picture = _read(Path(path))
    if size is not None:
        sides = np.asarray(size)
        if sides.shape not in ((), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
            raise InvalidInput(f"size is {size!r}; give a width, (width, height) or None")
        if not sides.shape:
            sides = np.array([sides, max(picture.height * int(sides) // picture.width, 1)])
        picture = picture.resize(tuple(sides.tolist()))
    if batch_size < 1:
        raise InvalidInput(f"batch_size is {batch_size}; it must be at least 1")
    pixels = (np.asarray(picture) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    return torch.from_numpy(pixels).float().permute(2, 0, 1).repeat(batch_size, 1, 1, 1)


def gram_matrix(features: torch.Tensor, normalize: bool = True) -> torch.Tensor:
    """(B, C, H, W) to the channels' (B, C, C) inner products, over C x H x W if `normalize`."""
    _require_batch(features, "features")
    flat = features.flatten(2)
    if normalize:  # beforehand, or the sums would overflow in float16
        flat = flat / (flat.shape[1] * flat.shape[2]) ** 0.5
    return flat @ flat.transpose(1, 2)


def total_variation(images: torch.Tensor) -> torch.Tensor:
    """The absolute differences between neighbouring pixels: summed per image, then averaged."""
    _require_batch(images, "images")
    precision = torch.promote_types(images.dtype, torch.float32)
    down, across = (images.to(precision).diff(dim=axis).abs().sum() for axis in (2, 3))
    return (down + across) / len(images)


def to_uint8(images: torch.Tensor | Array) -> Array:
    """Normalised (..., 3, H, W) back to uint8 (..., H, W, 3)."""
    values = torch.as_tensor(images.copy() if isinstance(images, np.ndarray) else images).detach()
    if values.ndim < 3 or values.shape[-3] != 3 or not values.is_floating_point():
        raise InvalidInput(
            f"images are {values.dtype} of shape {tuple(values.shape)}; give normalised floats "
            "of shape (..., 3, H, W)"
        )
    pixels = values.cpu().double().movedim(-3, -1).numpy() * IMAGENET_STD + IMAGENET_MEAN
    rounded: Array = np.rint(np.nan_to_num(pixels).clip(0, 1) * 255).astype(np.uint8, order="C")
    return rounded


def save_image(image: torch.Tensor | Array, path: str | os.PathLike[str]) -> None:
    """Writes (3, H, W), or a batch side by side, in the format of the suffix. Makes the folder."""
    picture = _optional("PIL.Image", "pillow").fromarray(_side_by_side(image))
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, quality=95)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot write {path}: {error}; choose another path") from None


def show_image(image: torch.Tensor | Array) -> None:
    """Shows (3, H, W), or a batch side by side, with matplotlib."""
    pyplot = _optional("matplotlib.pyplot", "matplotlib")
    pyplot.imshow(_side_by_side(image))
    pyplot.axis("off")
    pyplot.show()


def count_parameters(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _read(path: Path) -> Any:
    pillow, operations = (_optional(f"PIL.{name}", "pillow") for name in ("Image", "ImageOps"))
    try:
        with pillow.open(path) as stored:
            is_misread = stored.format == "TIFF" and _is_misread(stored.tag_v2)
            picture = operations.exif_transpose(stored)
            if stored.format == "PNG" and _lacks_rows(path.read_bytes()):
                raise ValueError("its pixels are cut short")
    except (OSError, ValueError, SyntaxError, zlib.error, pillow.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidInput(f"cannot read {path} as an image: {reason}; check the file") from None
    if is_misread:
        raise InvalidInput(f"Pillow misreads the samples of {path}; save it as a PNG")
    if picture.mode.startswith("I") or picture.mode == "F":  # Pillow would clip these to 255
        values, white = np.nan_to_num(np.asarray(picture)), 1 if picture.mode == "F" else 65535
        if values.min() < -0.25 * white or values.max() > 1.25 * white:
            raise InvalidInput(
                f"the samples of {path} go from {values.min():g} to {values.max():g}, and nothing "
                "says which value is white; use floats from 0 to 1, or 8 or 16 bits"
            )
        grey = np.rint(values * (255 / white)).clip(0, 255)
        alpha = (values != picture.info.get("transparency")) * 255
        picture = pillow.fromarray(np.dstack([grey, alpha]).astype(np.uint8))
    paper = pillow.new("RGBA", picture.size, "white")
    return pillow.alpha_composite(paper, picture.convert("RGBA")).convert("RGB")


def _lacks_rows(png: bytes) -> bool:
    """Pillow leaves the rows black that a PNG declares and does not hold."""
    width, height, bits, colours, is_interlaced = struct.unpack_from(">IIBBxxB", png, 16)
    depth = bits * {2: 3, 4: 2, 6: 4}.get(colours, 1)
    passes = _INTERLACED_PASSES if is_interlaced else [(0, 0, 1, 1)]
    sizes = [(len(range(x, width, dx)), len(range(y, height, dy))) for x, y, dx, dy in passes]
    missing = sum(rows * (1 + (columns * depth + 7) // 8) for columns, rows in sizes if columns)
    at, inflater = 8, zlib.decompressobj()
    while missing and at + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        if kind == b"IDAT":
            missing -= len(inflater.decompress(png[at + 8 : at + 8 + length], missing))
        at += length + 12
    return bool(missing)


def _is_misread(tags: Any) -> bool:
    """Of TIFFs with more than 8 bits, Pillow is right only for the plainest."""
    bits, kind = tags.get(258, (1,))[0], tags.get(339, (1,))[0]  # kind 1 is unsigned, 3 is float
    planes = tags.get(277, 1) if tags.get(284) == 2 else 1
    if (bits, kind) not in ((16, 1), (32, 3)):
        return bool(bits > 8 or kind != 1 or planes == 2)
    is_swapped = bits == 32 and tags.prefix == b"MM" and tags.get(259, 1) != 1
    is_inverted = tags.get(262) == 0
    return bool(is_swapped or is_inverted or planes > 1)


def _side_by_side(image: torch.Tensor | Array) -> Array:
    pixels = to_uint8(image)
    return np.hstack(list(pixels.reshape(-1, *pixels.shape[-3:])))


def _require_batch(tensor: torch.Tensor, name: str) -> None:
    if tensor.ndim != 4:
        raise InvalidInput(f"{name} have the shape {tuple(tensor.shape)}; give (B, C, H, W)")


def _optional(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Error(f"this helper needs {package}; run: pip install {package}") from None
