"""Decodes any JPEG with libjpeg, and tells damage from untidiness.

libjpeg only warns of either, and paints on. So a warning is an error here, and the file gets a
second try with everything taken out that is known to be harmless.
"""

import contextlib
import functools
import io
import re
from collections.abc import Iterator

import numpy as np
import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample
from batchwell_service.data.imaging.jpeg import FRAME_MARKERS, START_OF_SCAN, JpegHeader, is_segment

_HUFFMAN, _CONDITIONING, _QUANTISATION, _RESTARTS = 0xC4, 0xCC, 0xDB, 0xDD
_JFIF, _ADOBE, _END_OF_IMAGE = 0xE0, 0xEE, 0xD9
_SEQUENTIAL, _PROGRESSIVE, _FIRST_ARITHMETIC = (0xC0, 0xC1), 0xC2, 0xC9
_START, _END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\0\xff]")
_END_OF_SCAN = re.compile(rb"\xff[^\0\xff\xd0-\xd7]|\Z")


def decode_jpeg(data: bytes, header: JpegHeader, scale: int = 1) -> Array:
    """Three channels, BGR, or four as the file has them: CMYK with 255 for no ink."""
    if header.bits != 8 or header.components not in (1, 3, 4):
        raise BadSample(
            f"a {header.components}-channel JPEG of {header.bits} bits is not supported; "
            "save it with 8 bits, or as a PNG"
        )
    with contextlib.suppress(ValueError):
        return _strictly(data, header, scale)
    try:
        return _decode_tidied(_tidied(data, header.components), header, scale)
    except ValueError as error:
        raise BadSample(f"the JPEG is damaged or cut short ({error})") from None
    except (LookupError, ArithmeticError, OSError, SyntaxError):
        raise BadSample("the JPEG is damaged or cut short (its header is wrong)") from None


def _strictly(data: bytes, header: JpegHeader, scale: int) -> Array:
    height, width = -(-header.height // scale), -(-header.width // scale)
    least = {"min_height": height, "min_width": width} if scale > 1 else {}
    is_kept_grey = header.is_lossless and header.components == 1  # libjpeg would not convert it
    space = "CMYK" if header.components == 4 else "GRAY" if is_kept_grey else "BGR"
    pixels: Array = simplejpeg.decode_jpeg(data, space, strict=True, **least)
    return pixels.repeat(3, axis=2) if is_kept_grey else pixels


def _decode_tidied(data: bytes, header: JpegHeader, scale: int) -> Array:
    try:
        return _strictly(data + _END, header, scale)
    except ValueError as error:
        if "extraneous" in str(error) and data.endswith(b"\0"):  # arithmetic or lossless
            unpadded = data.rstrip(b"\0")
            return _strictly(unpadded + b"\0" * unpadded.endswith(b"\xff") + _END, header, scale)
        if "subsampling" not in str(error):
            raise
    # simplejpeg knows only the usual sampling. Pillow hides warnings, but the codes were checked.
    image = JpegImageFile(io.BytesIO(data + _END))
    image.draft(None, (max(header.width // scale, 1), max(header.height // scale, 1)))
    if image.mode == "CMYK":
        return ~np.asarray(image)
    return np.asarray(image.convert("RGB"))[..., ::-1].copy()


def _tidied(data: bytes, components: int) -> bytes:
    """Up to the end of the last scan, without metadata and stray bytes. Raises ValueError."""
    from batchwell_service.data.imaging.formats.stray_bytes import read_codes, without_stray_bytes

    parts, codes = [_START], read_codes(_standard_codes())
    kind, frame, interval = 0, b"", 0
    nonzero: dict[int, Array] = {}
    lacking: set[tuple[int, int]] = set()  # each component's coefficients, until their last bit
    for marker, body, coded in _segments(data):
        if marker in FRAME_MARKERS:
            kind, frame = marker, body
            lacking = {(name, place) for name in frame[6::3] for place in range(64)}
        elif marker == _HUFFMAN:
            codes |= read_codes(body)
        elif marker == _RESTARTS:
            interval = int.from_bytes(body)
        elif marker == _JFIF and body.startswith(b"JFIF\0"):  # it says that the colours are YCbCr
            body = b"JFIF\0\1\1\0\0\1\0\1\0\0"
        elif marker == _ADOBE and body.startswith(b"Adobe") and len(body) >= 12:
            # libjpeg takes an unknown transform for the usual one.
            body = body[:11] + bytes([body[11] and (2 if components == 4 else 1)])
        elif marker == START_OF_SCAN:
            if kind >= _FIRST_ARITHMETIC and _END not in data[data.rfind(coded) :]:
                raise ValueError("it has no end")  # this coding makes up any data that it lacks
            if kind in _SEQUENTIAL:
                body = body[:-3] + b"\0\x3f\0"  # some cameras leave these at 0
            if kind in (*_SEQUENTIAL, _PROGRESSIVE):
                coded = without_stray_bytes(coded, frame, body, codes, interval, nonzero)
            is_progressive, (first, last, bits) = kind & 3 == 2, body[-3:]
            if not is_progressive or not bits & 15:
                places = range(first, last + 1) if is_progressive else range(64)
                lacking -= {(name, place) for name in body[1:-3:2] for place in places}
        elif marker not in (_QUANTISATION, _CONDITIONING):
            continue
        parts += [bytes([0xFF, marker]), (len(body) + 2).to_bytes(2), body, coded]
        if frame and not lacking:
            return b"".join(parts)
    raise ValueError("a scan is missing")


def _segments(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each one's marker and body, and the coded data that follow a scan's."""
    at = len(_START)
    while (found := _MARKER.search(data, at)) and (marker := found[0][1]) != _END_OF_IMAGE:
        at = found.end()
        if is_segment(marker):
            end = at + int.from_bytes(data[at : at + 2])
            after = marker == START_OF_SCAN and _END_OF_SCAN.search(data, end)
            body, at = data[at + 2 : end], after.start() if after else end
            yield marker, body, data[end:at].rstrip(b"\xff")


@functools.cache
def _standard_codes() -> bytes:
    """Frames of motion JPEG leave these out."""
    plain = simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8))
    return b"".join(body for marker, body, _ in _segments(plain) if marker == _HUFFMAN)
