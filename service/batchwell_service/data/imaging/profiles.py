"""Converts pixels with an embedded colour profile to sRGB, as a viewer does."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

_SRGB_TOLERANCE = 2  # levels; the many profiles that are called sRGB differ by rounding


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """An RGB image. A damaged profile, or one for another kind of image, is ignored."""
    if image.mode == "LAB":
        return _from_lab().apply(image)
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if profile and (transform := transform_for(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(16)
def transform_for(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the pixels are best left as they are."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError, ValueError):
        return None
    if mode == "CMYK":
        return transform
    levels = np.linspace(0, 255, 18).astype(np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    probe = Image.fromarray(colours).convert(mode)
    moved = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(moved).max() > _SRGB_TOLERANCE else None


@functools.cache
def _from_lab() -> ImageCms.ImageCmsTransform:
    lab, srgb = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(lab, srgb, "LAB", "RGB")
