"""The one decoder: any ordinary image file to three uint8 channels, as a person sees it."""

import io
import warnings
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from batchwell._errors import BadSample
from batchwell._wire.batch import Array
from batchwell_service.imaging.jpeg import EXIF_ORIENTATION, read_jpeg_header

MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
_WHITE = (255, 255, 255)


class Decoded(NamedTuple):
    pixels: Array  # (H, W, 3), BGR, as stored
    orientation: int  # EXIF's, 1 to 8

    def upright(self) -> Array:
        pixels = cv2.transpose(self.pixels) if self.orientation >= 5 else self.pixels
        axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(self.orientation)
        return pixels if axis is None else cv2.flip(pixels, axis)


def decode_image(data: bytes, background: tuple[int, int, int] = _WHITE) -> Decoded:
    """Transparency is laid over `background`, an RGB colour. Raises BadSample."""
    header = read_jpeg_header(data)
    if header is None or header.components not in (1, 3):
        return _decode_with_pillow(data, background)
    _check_size(header.width, header.height)
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise BadSample("the JPEG is damaged or cut short")
    return Decoded(pixels, header.orientation)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadSample(f"{width}x{height} pixels are over the limit of {MAX_PIXELS:,}")


def _decode_with_pillow(data: bytes, background: tuple[int, int, int]) -> Decoded:
    """OpenCV leaves some WebP and AVIF files sideways, and some PNGs black."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            _check_size(*image.size)
            image.load()  # first, since a TIFF turns itself upright here and drops its tag
            orientation = image.getexif().get(EXIF_ORIENTATION, 1)
            rgb = _to_rgb(image, background)
    except (BadSample, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadSample("the file is empty" if not data else "the file is not an image") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadSample(f"the image cannot be decoded: {error}") from None
    pixels = cv2.cvtColor(np.asarray(rgb), cv2.COLOR_RGB2BGR)
    return Decoded(pixels, orientation if orientation in range(1, 9) else 1)


def _to_rgb(image: Image.Image, background: tuple[int, int, int]) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    canvas = Image.new("RGBA", image.size, background)
    return Image.alpha_composite(canvas, image.convert("RGBA")).convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """The full range maps to 0..255, as in a viewer. Pillow's own conversion clips."""
    values = np.asarray(image)
    scale = 255 if image.mode == "F" else 255 / 65535
    grey = np.clip(np.nan_to_num(values * scale) + 0.5, 0, 255).astype(np.uint8)
    if (clear := image.info.get("transparency")) is None:
        return Image.fromarray(grey)
    return Image.fromarray(np.dstack([grey, np.where(values == clear, 0, 255).astype(np.uint8)]))
