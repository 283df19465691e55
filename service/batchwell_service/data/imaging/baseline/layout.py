"""Reads the tables and the geometry that decoding needs."""

import struct
from typing import NamedTuple

import numpy as np

from batchwell.wire.batch import Array

CODES_BYTES = 16 + 256  # how many codes have each length, then their symbols
_FRAMES, _HUFFMAN, _QUANTISATION, _RESTARTS, _SCAN = (0xC0, 0xC1), 0xC4, 0xDB, 0xDD, 0xDA
_JFIF, _EXIF, _ADOBE, _COMMENT = 0xE0, 0xE1, 0xEE, 0xFE
_SAMPLING = {0x11: (1, 1), 0x21: (1, 2), 0x22: (2, 2)}
_LEAST_SIDE = 32  # a run of pixels.py; libjpeg also has other rules for tiny pictures' chroma


class Layout(NamedTuple):
    height: int
    width: int
    sampling: tuple[int, int]  # the luma pixels down and across one chroma pixel
    units: tuple[int, int]  # rows and columns; a unit is all blocks that cover one of chroma
    restart_interval: int  # in units
    steps: Array  # (3, 64) for each component, in zigzag order
    codes: Array  # (4, CODES_BYTES): luma DC and AC, chroma DC and AC
    start: int  # of the coded data
    has_exif: bool


def read_layout(data: bytes) -> Layout | None:
    """None unless the file is of the plain kind."""
    try:
        return _read(data) if data.startswith(b"\xff\xd8") else None
    except (LookupError, ValueError, struct.error):
        return None


def _read(data: bytes) -> Layout | None:
    steps: dict[int, bytes] = {}
    codes: dict[int, bytes] = {}
    at, frame, interval, has_exif = 2, b"", 0, False
    while True:
        prefix, marker, length = struct.unpack_from(">BBH", data, at)
        if prefix != 0xFF or length < 2:
            return None
        first, at = at + 4, at + 2 + length
        if _JFIF <= marker < _ADOBE or marker in (_ADOBE + 1, _COMMENT):
            has_exif = has_exif or (marker == _EXIF and data.startswith(b"Exif", first))
            continue
        body = data[first:at]
        if marker == _SCAN:
            return _layout(frame, body, steps, codes, interval, at, has_exif)
        if marker in _FRAMES and not frame:
            frame = body
        elif marker == _QUANTISATION:
            while body:
                if body[0] > 3 or len(body) < 65:  # 16-bit steps
                    return None
                steps[body[0]], body = body[1:65], body[65:]
        elif marker == _HUFFMAN:
            while body:
                end = 17 + sum(body[1:17])
                if body[0] & 0xEC or end > min(len(body), CODES_BYTES + 1):
                    return None
                codes[body[0]], body = body[1:end].ljust(CODES_BYTES, b"\0"), body[end:]
        elif marker == _RESTARTS:
            (interval,) = struct.unpack(">H", body)
        elif marker != _ADOBE or body[11] != 1:  # Adobe's other transforms are not YCbCr
            return None


def _layout(
    frame: bytes,
    scan: bytes,
    steps: dict[int, bytes],
    codes: dict[int, bytes],
    interval: int,
    start: int,
    has_exif: bool,
) -> Layout | None:
    bits, height, width, count, components = struct.unpack(">BHHB9s", frame)
    scanned, choices, spectrum = struct.unpack("B6s3s", scan)
    names, sampling, luma, chroma = components[::3], components[1::3], choices[1], choices[3]
    is_plain = (
        (bits, count, scanned, spectrum) == (8, 3, 3, b"\0\x3f\0")
        and names == choices[::2]
        and names in (b"\1\2\3", b"\0\1\2")
        and sampling[1:] == b"\x11\x11"
        and chroma == choices[5]
        and _LEAST_SIDE <= min(height, width) <= max(height, width) <= 65500
    )
    if not is_plain:
        return None
    tall, wide = _SAMPLING[sampling[0]]
    rows, columns = -(-height // (8 * tall)), -(-width // (8 * wide))
    chosen = (luma >> 4, 16 | luma & 15, chroma >> 4, 16 | chroma & 15)
    return Layout(
        height,
        width,
        (tall, wide),
        (rows, columns),
        interval or rows * columns,
        _rows([steps[number] for number in components[2::3]]),
        _rows([codes[number] for number in chosen]),
        start,
        has_exif,
    )


def _rows(rows: list[bytes]) -> Array:
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)
