"""Pillow refuses a PNG for a fault in any chunk, yet checks neither its pixels' count nor CRC."""

import contextlib
import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image, PngImagePlugin

from batchwell.wire.errors import BadSample
from batchwell_service.data.imaging.formats.deflate import inflate
from batchwell_service.data.imaging.levels import decode_with_opencv

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_GREY, _RGB, _PALETTE = 0, 2, 3
_CHANNELS = {_GREY: 1, _RGB: 3, _PALETTE: 1, 4: 2, 6: 4}
# Adam7's passes: the first column and row, and the steps between them.
_PASSES = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
_PASSES += [(0, 1, 1, 2)]
# Texts that may hold an orientation, and where Pillow looks for them.
_TEXTS = {b"exif": "exif", b"XML:com.adobe.xmp": "xmp"}
_HEXADECIMAL_EXIF = "Raw profile type exif"
_MOST_METADATA_BYTES = 32 << 20


class _Chunk(NamedTuple):
    kind: bytes
    body: memoryview
    whole: memoryview

    def fails_its_crc(self) -> bool:
        is_whole = len(self.whole) == len(self.body) + 12
        return is_whole and zlib.crc32(self.whole[4:-4]) != int.from_bytes(self.whole[-4:])


def open_png(data: bytes) -> Image.Image:
    """`data` may end anywhere after the pixels begin."""
    image = PngImagePlugin.PngImageFile(io.BytesIO(_without_metadata(data)))
    found = {}
    for chunk in _chunks(data):
        if chunk.kind == b"IDAT":  # as in browsers, what follows the pixels doesn't count
            break
        if chunk.kind in (b"eXIf", b"iCCP", b"tEXt", b"zTXt", b"iTXt"):
            name = bytes(chunk.body[:80]).partition(b"\0")[0]
            found[name if chunk.kind.endswith(b"t") else chunk.kind] = chunk
    for name, chunk in found.items():
        with contextlib.suppress(zlib.error, LookupError):
            image.info |= _metadata(name, chunk)
    return image


def load_png(data: bytes, image: Image.Image) -> Image.Image:
    width, height, bits, colours, is_interlaced = struct.unpack_from(">IIBBxxB", data, 16)
    if colours == _PALETTE and not image.palette:
        raise BadSample("the PNG is damaged (it has no palette)")
    image.load()
    pixels = [chunk for chunk in _chunks(data) if chunk.kind == b"IDAT"]
    fails_a_crc = any(chunk.fails_its_crc() for chunk in pixels)
    # Counting takes as long as decoding, so it needs a reason. Rows that are missing stay 0.
    ends_blank = not image.crop((0, height - 1, width, height)).tobytes().strip(b"\0")
    if fails_a_crc or ends_blank or is_interlaced or not data.endswith(_END):
        passes = _PASSES if is_interlaced else [(0, 0, 1, 1)]
        sizes = [(len(range(x, width, dx)), len(range(y, height, dy))) for x, y, dx, dy in passes]
        depth = bits * _CHANNELS[colours]
        _check_pixels(pixels, sum(h * (1 - (-w * depth // 8)) for w, h in sizes if w), fails_a_crc)
    if "transparency" in image.info:  # Pillow compares the clear colour with 8-bit pixels
        if colours == _RGB and bits == 16:
            deep = decode_with_opencv(_without_metadata(data) + _END)
            deep.info["icc_profile"] = image.info.get("icc_profile")
            return deep
        if colours == _GREY and bits in (2, 4) and image.info["transparency"] < 1 << bits:
            image.info["transparency"] *= 255 // ((1 << bits) - 1)
    return image


def _chunks(data: bytes) -> Iterator[_Chunk]:
    at, view = len(SIGNATURE), memoryview(data)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind in (b"IEND", bytes(4)):
            return
        yield _Chunk(kind, view[at + 8 : at + 8 + length], view[at : at + 12 + length])
        at += 12 + length


def _without_metadata(data: bytes) -> bytes:
    """The first frame's chunks."""
    parts: list[bytes | memoryview] = [SIGNATURE]
    has_pixels, clear_bytes = False, {b"\0": 2, b"\2": 6}.get(data[25:26], 0)
    for kind, body, whole in _chunks(data):
        has_pixels |= kind == b"IDAT"
        is_needed = kind in (b"IHDR", b"PLTE") or (kind == b"tRNS" and len(body) >= clear_bytes)
        if kind == b"IDAT" or (is_needed and not has_pixels):
            parts.append(whole)
    if not has_pixels:
        raise BadSample("the PNG is damaged or cut short (it has no pixels)")
    return b"".join(parts)


def _metadata(name: bytes, chunk: _Chunk) -> dict[Any, Any]:
    if name == b"eXIf":
        return {"exif": bytes(chunk.body)}
    if name not in (b"iCCP", _HEXADECIMAL_EXIF.encode(), *_TEXTS):
        return {}
    value = bytes(chunk.body).partition(b"\0")[2]
    if chunk.kind == b"iTXt":  # a flag, a method, a language and a translated name come first
        is_compressed, value = bool(value[0]), value[2:].split(b"\0", 2)[2]
    elif is_compressed := chunk.kind != b"tEXt":
        value = value[1:]
    if is_compressed:
        value = zlib.decompressobj().decompress(value, _MOST_METADATA_BYTES)
    if name == _HEXADECIMAL_EXIF.encode():
        return {_HEXADECIMAL_EXIF: value.decode("latin-1")}
    return {_TEXTS.get(name, "icc_profile"): value}


def _check_pixels(chunks: list[_Chunk], expected: int, fails_a_crc: bool) -> None:
    """A wrong CRC is forgiven if the compressed stream's own checksum is there, and right."""
    count, is_whole = inflate((chunk.body for chunk in chunks), 2 * expected)
    if count < expected:
        raise BadSample(f"the PNG is cut short (it has {100 * count // expected}% of its pixels)")
    if not is_whole and (fails_a_crc or count > expected):
        raise BadSample("the PNG is damaged (its pixels do not match their checksum)")
