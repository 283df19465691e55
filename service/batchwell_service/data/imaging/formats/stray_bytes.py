"""Finds out why bytes are left over after the last block of a JPEG's scan or restart interval.

A camera may have added them. Or damage made the decoder count too many blocks, so that the rest of
the picture is shifted, and they are its last blocks. libjpeg gives one warning for both.
"""

import functools
import re

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import checked_kernel

_RESTART = re.compile(rb"(\xff[\xd0-\xd7])")
_AC, _NO_CODES = 16, bytes(16)
_BLANK = bytes(4)

Codes = dict[int, bytes]  # by table: how many codes have each length, then their symbols
Band = tuple[int, int, int]  # a scan's first and last coefficient, and its two bit positions


def read_codes(segment: bytes) -> Codes:
    codes = {}
    while len(segment) > 16:
        end = 17 + sum(segment[1:17])
        codes[segment[0]], segment = segment[1:end], segment[end:]
    return codes


def without_stray_bytes(
    coded: bytes, frame: bytes, scan: bytes, codes: Codes, interval: int, nonzero: dict[int, Array]
) -> bytes:
    """A scan's coded data, each restart interval cut where its blocks end. Raises ValueError.

    `nonzero` goes from scan to scan: for each component's blocks, a bit for each coefficient.
    """
    (units, choices), band = _units(frame, scan), (scan[-3], scan[-2], scan[-1])
    if not band[0] <= band[1] < 64:
        raise ValueError("its header is wrong")
    tables = [(n >> 4, _AC | n & 15) for n in choices]
    lookups = np.array([[_lookup(codes.get(n, _NO_CODES)) for n in pair] for pair in tables])
    masks = np.zeros(units if band[0] else 0, np.int64)
    masks = nonzero.setdefault(scan[1], masks) if band[0] else masks
    interval, pieces, kept = interval or units, _RESTART.split(coded), []
    for number, first in enumerate(range(0, units, interval)):
        marker = bytes([0xFF, 0xD0 + (number - 1) % 8])
        if number and pieces[2 * number - 1 : 2 * number] != [marker]:
            raise ValueError("a restart marker is missing")
        stream = pieces[2 * number].rstrip(b"\xff").replace(b"\xff\0", b"\xff")
        length = _coded_length(stream, lookups, band, masks[first:], min(interval, units - first))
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


@functools.lru_cache(8)
def _lookup(table: bytes) -> Array:
    """For any 16 bits, 256 times the length of the code that they begin with, plus its symbol."""
    lengths = np.repeat(np.arange(1, 17), list(table[:16]))
    entries = lengths << 8 | np.frombuffer(table[16:], np.uint8)
    if (spans := 1 << 16 - lengths).sum() > 1 << 16:
        raise ValueError("a Huffman table is wrong")
    return np.pad(np.repeat(entries.astype(np.int16), spans), (0, (1 << 16) - spans.sum()))


def _coded_length(stream: bytes, lookups: Array, band: Band, masks: Array, units: int) -> int:
    bits, end = np.frombuffer(stream + bytes(3), np.uint8), 8 * len(stream)
    position = _after_units(bits, 0, end, lookups, band, masks, units)
    if position < 0:
        raise ValueError("its coded data are wrong, or end early")
    length = -(-position // 8)
    if length == len(stream):
        return length

    def is_padded(position: int) -> bool:
        ones = (1 << -position % 8) - 1
        return bool(bits[position // 8] & ones == ones)

    def read_on(at: int, block: int, units: int) -> int:
        return (
            at if at < 0 else _after_units(bits, at, end, lookups[block:], band, masks[:0], units)
        )

    if not bits[length:].any():  # padding, unless zeros took the place of the last blocks too
        is_harmless = not stream.endswith(_BLANK, 0, length)
    elif band[2] >> 4 or (band[0] and band[2]) or stream[length:] == b"\r\n":
        # A refining scan cannot be read on, but fails if its blocks or earlier ones are shifted.
        is_harmless = is_padded(position)
    else:  # an encoder ends with ones after a whole unit, and stray bytes seldom do
        # The decoder may be out of step, in any block of a unit.
        starts = [position] if band[0] else [read_on(position, n, 1) for n in range(len(lookups))]
        lasts = (read_on(at, 0, -1) for at in starts)
        is_harmless = is_padded(position) and not any(at >= 0 and is_padded(at) for at in lasts)
    if not is_harmless:
        raise ValueError("its coded data go on after the last block")
    return length


@checked_kernel
def _peek(bits: Array, position: int) -> int:
    """The next 16 bits."""
    at = position >> 3
    ahead = np.int64(bits[at]) << 16 | np.int64(bits[at + 1]) << 8 | bits[at + 2]
    return int(ahead >> 8 - (position & 7) & 0xFFFF)


@checked_kernel
def _after_units(
    bits: Array, position: int, end: int, lookups: Array, band: Band, masks: Array, units: int
) -> int:
    """-1 for wrong data. With `units` below 0, it reads until only a byte's padding may be left."""
    first, last, is_refining = band[0], band[1], band[2] >> 4 > 0
    if is_refining and not first:  # one bit for each block
        position += units * len(lookups)
        return position if position <= end else -1
    unit = ended = 0  # `ended` counts the blocks to come that have no more codes
    while unit < units or (units < 0 and end - position >= 8):
        mask = masks[unit] if unit < len(masks) else 0
        for block in range(len(lookups)):
            place = first
            while place <= last:
                zeros, size = 64, 0
                if not ended:
                    entry = lookups[block, min(place, 1), _peek(bits, position)]
                    zeros, size = entry >> 4 & 15, entry & 15
                    position += (entry >> 8) + size
                    if not entry or position > end or (is_refining and size > 1):
                        return -1
                    if place and not size and zeros < 15:
                        extra = zeros if first else 0
                        ended = (1 << extra) + (_peek(bits, position) >> 16 - extra)
                        position, zeros = position + extra, 64
                while is_refining and place <= last and (zeros or mask >> place & 1):
                    is_set = mask >> place & 1  # then it gets one more bit, and is no zero
                    position, zeros, place = position + is_set, zeros - 1 + is_set, place + 1
                place += zeros
                if position > end or (place > last and not ended):
                    return -1
                if size:
                    mask |= 1 << place
                place += 1
            ended = max(ended - 1, 0)
        if unit < len(masks):
            masks[unit] = mask
        unit += 1
    return -1 if ended and units > 0 else position
