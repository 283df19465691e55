"""Reads a JPEG's size, orientation and colour profile from its markers, without decoding it."""

import struct
from typing import NamedTuple

EXIF_ORIENTATION = 0x0112
FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_APP1, _APP2, START_OF_SCAN = 0xE1, 0xE2, 0xDA


class JpegHeader(NamedTuple):
    width: int
    height: int
    components: int
    orientation: int
    profile: bytes = b""  # ICC
    is_lossless: bool = False
    bits: int = 8


def is_segment(marker: int) -> bool:
    """Whether a length and a body follow 0xFF and this byte."""
    return 0xC0 <= marker < 0xD0 or START_OF_SCAN <= marker < 0xFF


def read_jpeg_header(data: bytes) -> JpegHeader | None:
    """None unless `data` begins with a JPEG's whole header."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, orientation, frame, is_lossless = 2, None, None, False
    profile_parts: list[bytes] = []
    while (at := data.find(b"\xff", at)) >= 0 and at + 10 <= len(data):
        marker = data[at + 1]
        if not is_segment(marker):  # stray bytes between segments, which decoders skip
            at += 1
            continue
        if marker == START_OF_SCAN:
            if not frame:
                return None
            profile = b"".join(part[2:] for part in sorted(profile_parts))
            bits, height, width, count = frame
            return JpegHeader(width, height, count, orientation or 1, profile, is_lossless, bits)
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if marker in FRAME_MARKERS:
            frame, is_lossless = struct.unpack_from(">BHHB", data, at + 4), marker & 3 == 3
        elif marker == _APP2 and data[at + 4 : at + 16] == b"ICC_PROFILE\0":
            profile_parts.append(data[at + 16 : end])  # its number, their count, its bytes
        elif marker == _APP1 and not orientation and data[at + 4 : at + 10] == b"Exif\0\0":
            orientation = _orientation(data[at + 10 : end])
        at = end
    return None


def _orientation(tiff: bytes) -> int:
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            if tag == EXIF_ORIENTATION:
                (value,) = struct.unpack_from(order + ("H" if kind == 3 else "I"), tiff, at + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
