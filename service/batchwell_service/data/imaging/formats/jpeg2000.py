"""Pillow leaves missing tiles black, and turns the brightest levels of deep colour to 0."""

import re
import struct

from PIL import Image

from batchwell.wire.errors import BadSample
from batchwell_service.data.imaging.levels import decode_with_opencv

_START, _END = b"\xff\x4f\xff\x51", b"\xff\xd9"
_TILE = re.compile(rb"\xff\x90\0\x0a(..)", re.DOTALL)  # coded data never hold such a marker


def load_jpeg2000(data: bytes, image: Image.Image) -> Image.Image:
    start = data.index(_START, max(data.find(b"jp2c"), 0))
    right, bottom, wide, tall, left, top, depth = struct.unpack_from(">2I8x4I2xB", data, start + 8)
    tiles = {found[1]: found.end() for found in _TILE.finditer(data, start)}
    expected = -(-(right - left) // wide) * -(-(bottom - top) // tall)
    if len(tiles) < expected or data.find(_END, min(tiles.values())) < 0:
        raise BadSample("the JPEG 2000 file is cut short")
    bits = (depth & 127) + 1
    if bits <= 8 or image.mode == "I;16":
        image.load()
        return image
    if image.mode not in ("RGB", "RGBA") or bits > 16 or depth & 128:
        raise BadSample(
            f"a JPEG 2000 file in {image.mode} with {bits} {'signed ' * (depth >> 7)}bits is not "
            "supported; save it as grey or RGB, with 8 or 16 bits"
        )
    return decode_with_opencv(data, white=(1 << bits) - 1)
