"""The one decoder: any ordinary image file to three uint8 channels, as a person sees it."""

import os
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.imaging.baseline.layout import read_layout
from batchwell_service.data.imaging.formats.libjpeg import decode_jpeg
from batchwell_service.data.imaging.jpeg import JpegHeader, read_jpeg_header
from batchwell_service.data.imaging.levels import to_eight_bits
from batchwell_service.data.imaging.limits import check_size
from batchwell_service.data.imaging.opening import open_image
from batchwell_service.data.imaging.picture import WHITE, Box, Picture, reduction_for
from batchwell_service.data.imaging.profiles import to_srgb, transform_for

_DECODER_VARIABLE = "BATCHWELL_JPEG_DECODER"
_PIXELS_AT_ONCE = 1 << 20


class Decoded(NamedTuple):
    pixels: Array  # (H, W, 3), BGR, as stored
    orientation: int  # EXIF's, 1 to 8

    def upright(self) -> Array:
        pixels = cv2.transpose(self.pixels) if self.orientation >= 5 else self.pixels
        axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(self.orientation)
        return pixels if axis is None else cv2.flip(pixels, axis)


def decode_image(
    data: bytes,
    background: tuple[int, int, int] = WHITE,
    needed: tuple[int, int] | None = None,
    color_profiles: bool = False,
) -> Decoded:
    """Transparency is laid over `background`, an RGB colour. Raises BadSample.

    `needed` is the upright (height, width) to which the caller will resize the whole picture.
    A JPEG may then come back reduced, to no less than twice that.

    RGB and grey profiles apply only with `color_profiles`: the loaders that most models were
    trained with ignore them. CMYK numbers mean little without theirs, so it always applies.
    """
    header = read_jpeg_header(data)
    if header is None:
        with open_image(data) as (opened, orientation):
            check_size(opened.width, opened.height, opened.channels, data)
            image = opened.load()
            profile = image.info.get("icc_profile")
            is_applied = isinstance(profile, bytes) and (color_profiles or image.mode == "CMYK")
            return Decoded(_to_bgr(image, background, profile if is_applied else None), orientation)
    check_size(header.width, header.height, header.components, data)
    pixels = decode_jpeg(data, header, _reduction(header, needed))
    mode = "RGB" if header.components == 3 else "L"
    if pixels.shape[2] == 4:
        image = Image.frombytes("CMYK", pixels.shape[1::-1], pixels.data, "raw", "CMYK;I")
    elif color_profiles and header.profile and transform_for(header.profile, mode):
        image = Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)).convert(mode)
    else:
        return Decoded(pixels, header.orientation)
    return Decoded(_to_bgr(image, background, header.profile), header.orientation)


def open_plain_jpeg(
    data: bytes, needed: tuple[int, int] | None = None, color_profiles: bool = False
) -> Picture | None:
    """`decode_image`'s pixels, sooner and in parts, if it would neither turn nor alter them."""
    if not (_uses_own_decoder() and (layout := read_layout(data))):
        return None
    size = layout.height, layout.width
    if layout.has_exif or color_profiles:  # most files are spared this second walk
        header = read_jpeg_header(data)
        if not header or header.orientation != 1 or (color_profiles and header.profile):
            return None
    if needed and reduction_for(size, needed) > 1:
        return None
    check_size(layout.width, layout.height, 3, data)

    def part(box: Box) -> Array:
        from batchwell_service.data.imaging.baseline.decoder import decode_part

        pixels = decode_part(data, layout, box)
        return decode_image(data).pixels if pixels is None else pixels

    return Picture(size, part)


def warm_up_decoding() -> None:
    if picture := open_plain_jpeg(simplejpeg.encode_jpeg(np.zeros((64, 64, 3), np.uint8))):
        picture.whole()


def _uses_own_decoder() -> bool:
    choice = os.environ.get(_DECODER_VARIABLE) or "batchwell"
    if choice not in ("batchwell", "libjpeg"):
        raise InvalidInput(f"{_DECODER_VARIABLE} is {choice!r}; set it to batchwell or libjpeg")
    return choice == "batchwell"


def _reduction(header: JpegHeader, needed: tuple[int, int] | None) -> int:
    upright = (header.height, header.width)[:: -1 if header.orientation >= 5 else 1]
    return 1 if header.is_lossless else reduction_for(upright, needed)


def _to_bgr(image: Image.Image, background: tuple[int, int, int], profile: bytes | None) -> Array:
    """A band at a time, since each step of the conversion makes a copy."""
    if image.mode in ("I", "F"):  # their range is judged over the whole picture
        image = to_eight_bits(image)
    width, height = image.size
    pixels, rows = np.empty((height, width, 3), np.uint8), max(_PIXELS_AT_ONCE // width, 1)
    for top in range(0, height, rows):
        band = image if height <= rows else image.crop((0, top, width, min(top + rows, height)))
        rgb = np.asarray(to_rgb(band, background, profile))
        cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR, pixels[top : top + rows])
    return pixels


def to_rgb(
    image: Image.Image, background: tuple[int, int, int], profile: bytes | None
) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = to_eight_bits(image)
    if not image.has_transparency_data:
        return to_srgb(image, profile)
    image = image.convert("LA" if image.mode in ("L", "LA", "La") else "RGBA")
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(to_srgb(image, profile), mask=image.getchannel("A"))
    return canvas
