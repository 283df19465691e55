"""An image's upright size, from as little of its file as will tell."""

import struct
from collections.abc import Callable

from batchwell.wire.errors import BadSample
from batchwell_service.data.imaging.formats.png import SIGNATURE as _PNG
from batchwell_service.data.imaging.jpeg import read_jpeg_header
from batchwell_service.data.imaging.opening import open_image

IMAGE_SUFFIXES = frozenset(
    (
        *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif", "gif", "bmp"),
        *("tif", "tiff", "ppm", "pgm", "pbm", "pnm", "jp2"),
    )
)
UNKNOWN = (0, 0)
_PREFIXES = (1 << 14, 1 << 17, 1 << 21)


def upright_size(read: Callable[[int], bytes], file_size: int) -> tuple[int, int]:
    """Height and width as `decode_image` will give them, or UNKNOWN.

    `read(n)` returns the file's first n bytes.
    """
    return size_and_orientation(read, file_size)[:2]


def size_and_orientation(read: Callable[[int], bytes], file_size: int) -> tuple[int, int, int]:
    """`upright_size`, and the EXIF orientation that it has allowed for."""
    for length in (*(n for n in _PREFIXES if n < file_size), file_size):
        data = read(length) if length > 0 else b""
        if stored := _as_stored(data, is_whole=length == file_size):
            height, width, orientation = stored
            if not 0 < min(height, width) <= max(height, width) < 2**31:
                break
            return (width, height, orientation) if orientation >= 5 else stored
    return *UNKNOWN, 0


def _as_stored(data: bytes, is_whole: bool) -> tuple[int, int, int] | None:
    if data.startswith(b"\xff\xd8"):
        jpeg = read_jpeg_header(data)
        return (jpeg.height, jpeg.width, jpeg.orientation) if jpeg else None
    if size := _plain_png_size(data) or _plain_webp_size(data):
        return *size, 1
    # The others may keep their orientation anywhere in the file.
    if not is_whole and not data.startswith((_PNG, b"BM", b"GIF8", b"P")):
        return None
    try:
        with open_image(data) as (image, orientation):
            return image.height, image.width, orientation
    except BadSample:
        return None


def _plain_png_size(data: bytes) -> tuple[int, int] | None:
    """None if a chunk before the pixels could hold an orientation."""
    at = len(_PNG)
    while data.startswith(_PNG) and at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IDAT" and at > 24:
            width, height = struct.unpack_from(">II", data, 16)
            return height, width
        if kind in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
            break
        at += length + 12
    return None


def _plain_webp_size(data: bytes) -> tuple[int, int] | None:
    """None if the file says that it has EXIF or XMP data, which follow the pixels."""
    if not data.startswith(b"RIFF") or len(data) < 30:
        return None
    if data[8:16] == b"WEBPVP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return height & 0x3FFF, width & 0x3FFF
    if data[8:16] == b"WEBPVP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    if data[8:16] == b"WEBPVP8X" and not data[20] & 0x0C:
        return int.from_bytes(data[27:30], "little") + 1, int.from_bytes(data[24:27], "little") + 1
    return None
