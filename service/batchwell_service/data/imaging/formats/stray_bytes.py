"""Finds out why bytes are left over after a sequential JPEG's last block.

A camera may have added them. Or damage made the decoder count too many blocks, so that the rest of
the picture is shifted, and they are its last blocks. libjpeg gives one warning for both.
"""

import re

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import checked_kernel

_RESTART = re.compile(rb"(\xff[\xd0-\xd7])")
_AC, _SIXTEEN_ZEROS = 16, 0xF0
_BLANK = bytes(4)

Codes = dict[int, bytes]  # by table: how many codes have each length, then their symbols


def read_codes(segment: bytes) -> Codes:
    codes = {}
    while len(segment) > 16:
        end = 17 + sum(segment[1:17])
        codes[segment[0]], segment = segment[1:end], segment[end:]
    return codes


def without_stray_bytes(
    coded: bytes, frame: bytes, scan: bytes, codes: Codes, interval: int
) -> bytes:
    """A scan's coded data, each restart interval cut where its blocks end. Raises ValueError."""
    units, choices = _units(frame, scan)
    lookups = np.array([[_lookup(codes[n >> 4]), _lookup(codes[_AC | n & 15])] for n in choices])
    interval, pieces, kept = interval or units, _RESTART.split(coded), []
    for number, first in enumerate(range(0, units, interval)):
        marker = bytes([0xFF, 0xD0 + (number - 1) % 8])
        if number and pieces[2 * number - 1 : 2 * number] != [marker]:
            raise ValueError("a restart marker is missing")
        stream = pieces[2 * number].rstrip(b"\xff").replace(b"\xff\0", b"\xff")
        length = _coded_length(stream, lookups, min(interval, units - first))
        if first + interval < units and stream[length:].strip(b"\0"):
            raise ValueError("its coded data go on after a restart interval's last block")
        kept += [marker, stream[:length].replace(b"\xff", b"\xff\0")]
    return b"".join(kept[1:])


def _units(frame: bytes, scan: bytes) -> tuple[int, list[int]]:
    """How many units the scan has, and the tables of each block in one."""
    height, width = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
    across, down = zip(*(divmod(sampling, 16) for sampling in frame[7::3]), strict=True)
    scanned = [frame[6::3].index(name) for name in scan[1:-3:2]]
    if len(scanned) == 1:  # its unit is one block
        height, width, choices = height * down[scanned[0]], width * across[scanned[0]], [scan[2]]
    else:
        pairs = zip(scanned, scan[2:-3:2], strict=True)
        choices = [tables for n, tables in pairs for _ in range(across[n] * down[n])]
    if not 0 < len(choices) <= 10:
        raise ValueError("its header is wrong")
    return -(-height // (8 * max(down))) * -(-width // (8 * max(across))), choices


def _lookup(table: bytes) -> Array:
    """For any 16 bits, 256 times the length of the code that they begin with, plus its symbol."""
    lengths = np.repeat(np.arange(1, 17), list(table[:16]))
    entries = lengths << 8 | np.frombuffer(table[16:], np.uint8)
    if (spans := 1 << 16 - lengths).sum() > 1 << 16:
        raise ValueError("a Huffman table is wrong")
    return np.pad(np.repeat(entries.astype(np.int16), spans), (0, (1 << 16) - spans.sum()))


def _coded_length(stream: bytes, lookups: Array, units: int) -> int:
    bits, end = np.frombuffer(stream + bytes(3), np.uint8), 8 * len(stream)
    position = _after_units(bits, 0, end, lookups, units)
    if position < 0:
        raise ValueError("its coded data are wrong, or end early")
    length = -(-position // 8)
    if length == len(stream):
        return length

    def is_padded(position: int) -> bool:
        ones = (1 << -position % 8) - 1
        return bool(bits[position // 8] & ones == ones)

    if not bits[length:].any():  # padding, unless zeros took the place of the last blocks too
        is_harmless = not stream.endswith(_BLANK, 0, length)
    else:  # an encoder ends with ones after a whole unit, and stray bytes seldom do
        # The decoder may be out of step, in any block of a unit.
        starts = (_after_units(bits, position, end, lookups[n:], 1) for n in range(len(lookups)))
        lasts = (_after_units(bits, at, end, lookups, -1) for at in starts if at >= 0)
        is_harmless = is_padded(position) and not any(at >= 0 and is_padded(at) for at in lasts)
    if not is_harmless:
        raise ValueError("its coded data go on after the last block")
    return length


@checked_kernel
def _after_units(bits: Array, position: int, end: int, lookups: Array, units: int) -> int:
    """-1 for wrong data. With `units` below 0, it reads until less than a byte is left."""
    while units > 0 or (units < 0 and end - position >= 8):
        for block in range(len(lookups)):
            place = 0
            while place < 64:
                at = position >> 3
                ahead = np.int64(bits[at]) << 16 | np.int64(bits[at + 1]) << 8 | bits[at + 2]
                entry = lookups[block, min(place, 1), ahead >> 8 - (position & 7) & 0xFFFF]
                position += (entry >> 8) + (entry & 15)
                if place == 0 or entry & 15 or entry & 255 == _SIXTEEN_ZEROS:
                    place += (entry >> 4 & 15) + 1
                else:
                    place = 64
                if not entry or position > end or place > 64:
                    return -1
        units -= 1
    return position
