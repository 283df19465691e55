"""Opens a file of any format but JPEG: its header at once, and its pixels when they are wanted."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from PIL import Image, ImageFile, UnidentifiedImageError

from batchwell.wire.errors import BadSample
from batchwell_service.data.imaging.formats import png, tiff
from batchwell_service.data.imaging.formats.jpeg2000 import load_jpeg2000
from batchwell_service.data.imaging.formats.settings import pillow_setting, quiet_pillow
from batchwell_service.data.imaging.jpeg import EXIF_ORIENTATION
from batchwell_service.data.imaging.limits import MAX_PIXELS

_OTHER_FORMATS = ("WEBP", "AVIF", "GIF", "BMP", "PPM", "JPEG2000")
_AVIF_EXIF_ITEM = re.compile(rb"(infe\x02.{7}|infe\x03.{9})Exif", re.DOTALL)
# Why Pillow may not know a file, by its first bytes.
_PROBLEMS = {
    rb"\Z": "the file is empty",
    rb"\xff\xd8": "the JPEG is damaged or cut short (in its header)",
    rb"RIFF....WEBP|....ftypavi|GIF8|BM|P[1-6]\s|....jP  ": "its header is damaged or cut short",
    rb"....ftyp(hei|hev|mif1)": "the file is HEIC, which is not supported; convert it",
    rb"\xff\x0a|....JXL ": "the file is JPEG XL, which is not supported; convert it",
    rb"P[F7]\s": "the file is colour PFM or PAM, which is not supported; convert it",
    rb"version https://git-lfs": "the file is a Git LFS pointer; run git lfs pull",
    rb"": "the file is not an image of a known format",
}


class Opened(NamedTuple):
    width: int
    height: int
    channels: int
    load: Callable[[], Image.Image]


@contextlib.contextmanager
def open_image(data: bytes) -> Iterator[tuple[Opened, int]]:
    """The image, not yet decoded, and its orientation. Failures inside become BadSample."""
    try:
        with quiet_pillow():
            yield _open(data)
    except (BadSample, MemoryError):
        raise
    except UnidentifiedImageError:
        problem = next(why for start, why in _PROBLEMS.items() if re.match(start, data, re.DOTALL))
        raise BadSample(problem) from None
    except Image.DecompressionBombError:
        raise BadSample(f"its pixels are over the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadSample(f"the image cannot be decoded: {error}") from None


def _open(data: bytes) -> tuple[Opened, int]:
    """By Pillow, since OpenCV leaves some WebP and AVIF files sideways, and some PNGs black."""
    if data.startswith(tiff.SIGNATURES):
        page = tiff.Tiff(data)
        return Opened(*page.size, page.channels, lambda: _strictly(page.load)), page.orientation
    image = png.open_png(data) if data.startswith(png.SIGNATURE) else _open_other(data)

    def load() -> Image.Image:
        if image.format == "PNG":
            return png.load_png(data, image)
        if image.format == "JPEG2000":
            return load_jpeg2000(data, image)
        image.load()
        return image

    return Opened(*image.size, len(image.getbands()), lambda: _strictly(load)), _orientation(image)


def _open_other(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_OTHER_FORMATS)
    except Exception:
        # libavif refuses damaged EXIF data, though an AVIF keeps its orientation elsewhere.
        if data[4:8] != b"ftyp":
            raise
        return Image.open(io.BytesIO(_AVIF_EXIF_ITEM.sub(rb"\1skip", data)), formats=("AVIF",))


def _strictly(load: Callable[[], Image.Image]) -> Image.Image:
    """Many a data set's module switches this on when it is imported."""
    with pillow_setting(ImageFile, "LOAD_TRUNCATED_IMAGES", False):
        return load()


def _orientation(image: Image.Image) -> int:
    try:
        # The PNG class would decode the pixels to look behind them, where viewers don't.
        orientation = Image.Image.getexif(image).get(EXIF_ORIENTATION, 1)
    except Exception:  # damaged EXIF data do not spoil a picture
        return 1
    return int(orientation) if orientation in range(1, 9) else 1
