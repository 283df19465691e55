"""Decodes a block's coefficients, up to two for each look-up in a table.

A symbol is a Huffman code, then the bits of a value. If the code and the first of those bits are
known, the value is all these bits as a number, plus a bias. A table's entry says this of the one
or two symbols that begin with its index:

    byte 0     the bits of both symbols       byte 1     the bits of the first
    byte 2     the step in zigzag order to the first's coefficient; byte 3, to the second's
    bytes 4-5  the first's bias               bytes 6-7  the second's

An entry for one symbol names it twice. One for a code that is too long holds, in place of biases,
the first code that is as long as the index, and where its symbol is.
"""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import inner_kernel, kernel
from batchwell_service.data.imaging.baseline.layout import CODES_BYTES
from batchwell_service.data.imaging.lanes import Lanes, byte_at, inlined

AC_BITS, DC_BITS = 11, 8
TABLE_ENTRIES = 1 << AC_BITS
ROW_BYTES = 16  # from a block's coefficient to its next; seven other blocks' lie between
LAST = 63
_END_OF_BLOCK, _UNKNOWN = 128, 255  # steps that no coefficient has
_UNKNOWN_ENTRY = _UNKNOWN * 0x101 << 16
_MAX_VALUE_BITS = 11


@inlined
def _bits_at(stream: Lanes, position: Lanes) -> Lanes:
    """At least 57 bits from a position on, the first one highest."""
    return (stream + (position >> 3)).load(np.int64).byteswap() << (position & 7)


@inlined
def _top(bits: Lanes, count: Lanes) -> Lanes:
    return bits.to(np.uint64) >> (count * -1 & 63)


@inlined
def _word(address: Lanes) -> Lanes:
    return address.load(np.int64)


@inlined
def _short(address: Lanes) -> Lanes:
    return address.load(np.uint16)


@inlined
def _put(block: Lanes, place: Lanes, value: Lanes) -> None:
    (block + place * ROW_BYTES).store(value.to(np.int16))


@inner_kernel
def _entry(code: int, length: int, symbol: int, is_positive: int, is_dc: bool) -> int:
    run, size = (0, symbol) if is_dc else (symbol >> 4, symbol & 15)
    step = run + 1 if size or run == 15 or is_dc else _END_OF_BLOCK
    bias = -(code << size) - (0 if is_positive else (1 << size) - 1) & 0xFFFF
    return (length + size) * 0x101 | step * 0x101 << 16 | bias * 0x10001 << 32


@kernel
def fill_table(codes: Array, table: Array, is_dc: bool) -> bool:
    """False if the codes are no prefix code."""
    width = DC_BITS if is_dc else AC_BITS
    singles, known = np.empty(1 << width, np.int64), np.empty(1 << width, np.uint8)
    code, at, filled, unknown = 0, 16, 0, 0
    for length in range(1, 17):
        if length == width:
            unknown = _UNKNOWN_ENTRY | code << 32 | at << 48
        for _ in range(codes[length - 1]):
            symbol = byte_at(codes.ctypes.data + at)
            if code >= (1 << length) - 1 or symbol & 15 > _MAX_VALUE_BITS:
                return False
            if is_dc and symbol > _MAX_VALUE_BITS:
                return False
            signs = 1 if symbol & 15 else 0
            spare = width - length - signs
            for sign in range(signs + 1 if length <= width else 0):
                entry = _entry(code, length, symbol, sign, is_dc) if spare >= 0 else unknown
                end = filled + (1 << spare if spare >= 0 else sign)
                while filled < end:
                    singles[filled], known[filled] = entry, length + signs
                    filled += 1
            code, at = code + 1, at + 1
        code <<= 1
    for index in range(filled, 1 << width):
        singles[index], known[index] = unknown, width + 1
    for index in range(1 << width):
        entry = table[index] = singles[index]
        used, step = entry & 255, entry >> 16 & 255
        following = index << used & (1 << width) - 1
        if not is_dc and step <= LAST and used + known[following] <= width:
            second = singles[following]
            bias = (second >> 48) - (index >> width - used << (second & 255))
            table[index] = (entry & 0xFFFFFFFFFFFF) + (second & 0xFF0000FF) | bias << 48
    return True


@inner_kernel
def _long_entry(entry: int, codes: int, bits: int, length: int) -> int:
    """Goes on from a table's entry for a code that is too long. 0 if there is no such code."""
    first, at, is_dc = entry >> 32 & 0xFFFF, codes + (entry >> 48), length == DC_BITS
    while length <= 16:
        code, count = _top(bits, length), byte_at(codes + length - 1)
        if code - first < count:
            return _entry(code, length, byte_at(at + code - first), bits << length < 0, is_dc)
        first, at, length = first + count << 1, at + count, length + 1
    return 0


@inner_kernel
def _read_block(stream: int, position: int, table: int, codes: int, level: int, block: int) -> int:
    """Stores the coefficients that are not 0, and junk in a 65th.

    The AC's table and codes follow the DC's. `level` holds the component's last DC.
    """
    bits = _bits_at(stream, position)
    entry = _word(table + 8 * _top(bits, DC_BITS))
    if entry >> 16 & 255 == _UNKNOWN:
        entry = _long_entry(entry, codes, bits, DC_BITS)
        if not entry:
            return -1
    dc = _short(level) + _top(bits, entry) + (entry >> 48)
    _put(level, 0, dc)
    _put(block, 0, dc)
    # `ahead` is at hand sooner than `bits`, and the next look-up waits for nothing else.
    ahead, position, place = bits << (entry & 63), position + (entry & 255), 0
    while True:
        at, bits = table + 8 * (TABLE_ENTRIES + _top(ahead, AC_BITS)), _bits_at(stream, position)
        used, second = byte_at(at), place + byte_at(at + 3)
        if second < LAST:
            _put(block, place + byte_at(at + 2), _top(bits, byte_at(at + 1)) + _short(at + 4))
            _put(block, second, _top(bits, used) + _short(at + 6))
        else:
            entry = _word(at)
            if entry >> 16 & 255 == _UNKNOWN:
                entry = _long_entry(entry, codes + CODES_BYTES, bits, AC_BITS)
                if not entry:
                    return -1
            first = place + (entry >> 16 & 255)
            _put(block, min(first, LAST + 1), _top(bits, entry >> 8) + (entry >> 32))
            # After a block's end, what looked like a second symbol belongs to the next block.
            is_second = np.int64(first < LAST)
            used, second = entry >> 8 - 8 * is_second & 255, entry >> 16 + 8 * is_second & 255
            second += place
            _put(
                block, min(second | 64 - 64 * is_second, LAST + 1), _top(bits, used) + (entry >> 48)
            )
            if second >= LAST:
                return -1 if 0 <= second - LAST - 1 < _END_OF_BLOCK - LAST - 1 else position + used
        ahead, position, place = bits << (used & 63), position + used, second


@kernel
def read_blocks(stream: int, position: int, end: int, routes: int, count: int) -> int:
    """Returns the next position, or -1 for wrong data. A block may be read beyond `end`.

    `routes` has four addresses for each block, which are `_read_block`'s last arguments.
    """
    for route in range(routes, routes + 32 * count, 32):
        table, codes = _word(route), _word(route + 8)
        position = _read_block(stream, position, table, codes, _word(route + 16), _word(route + 24))
        if not 0 <= position <= end:
            return -1
    return position
