"""Decodes blocks' coefficients, up to two for each look-up in a table.

A symbol is a Huffman code, then the bits of a value. If the code and the first of those bits are
known, the value is all these bits as a number, plus a bias. A table's entry says this of the one
or two symbols that begin with its index:

    byte 0     the bits of both symbols       byte 1     the bits of the first; 128 more if it ends
    byte 2     the STEPs in zigzag order to the first's coefficient; byte 3, to the second's
    bytes 4-5  the first's value              bytes 6-7  the second's bias

An entry for one symbol names it twice. One for a code that is too long holds, in its last bytes,
the first code that is as long as the index, and where its symbol is.
"""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import inner_kernel, kernel
from batchwell_service.data.imaging.lanes import (
    Lanes,
    byte_at,
    either,
    inlined,
    put_short,
    rarely,
    short_at,
    word_at,
)

AC_BITS, DC_BITS = 11, 8
TABLE_ENTRIES = 1 << AC_BITS
BLOCKS = 8  # lie interleaved, so that the inverse DCT has one in each lane
ROW_BYTES = 2 * BLOCKS  # from a block's coefficient to its next
STEP = ROW_BYTES // 8  # the same in words, the largest unit by which an address is scaled for free
ROWS = 64 + 16  # after a last coefficient, what looked like a second symbol is stored as junk
ENDS = 128  # marks the symbol that ends a block
READERS = 3
_UNKNOWN = 255  # a step that no coefficient has
_UNKNOWN_ENTRY = _UNKNOWN * 0x101 << 16
_MAX_VALUE_BITS = 11
MOST_BITS = 16 + _MAX_VALUE_BITS  # of a symbol

# A bit's address, that of the block's end, and the address of its last coefficient so far.
Reader = tuple[int, int, int]


@inlined
def bits_at(position: Lanes) -> Lanes:
    """At least 57 bits from a bit's address on, the first one highest."""
    return (position >> 3).load(np.int64).byteswap() << (position & 7)


@inlined
def top(bits: Lanes, count: Lanes) -> Lanes:
    return bits.to(np.uint64) >> (count * -1 & 63)


@inner_kernel
def is_end(symbol: int, is_dc: bool) -> bool:
    return not (is_dc or symbol & 15 or symbol == 0xF0)


@inner_kernel
def _entry(code: int, length: int, symbol: int, is_positive: int, is_dc: bool) -> int:
    """The end of a block is stored as one more 0."""
    size, ends = symbol & 15, ENDS * is_end(symbol, is_dc)
    step = STEP * (1 if ends else (symbol >> 4) + 1)
    bias = -(code << size) - (0 if is_positive else (1 << size) - 1) & 0xFFFF
    return (length + size) * 0x101 | ends << 8 | step * 0x101 << 16 | bias << 48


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
        used = entry & 255
        following = index << used & (1 << width) - 1
        is_open = not (is_dc or entry >> 8 & ENDS or entry >> 16 & 255 == _UNKNOWN)
        if is_open and used + known[following] <= width:
            second = singles[following]
            first = index >> width - used
            value, bias = first + (entry >> 48) & 0xFFFF, (second >> 48) - (first << (second & 255))
            table[index] = (entry & 0xFFFFFFFF) + (second & 0xFF0000FF) | value << 32 | bias << 48
    return True


@inner_kernel
def _long_entry(entry: int, codes: int, bits: int, length: int) -> int:
    """Goes on from a table's entry for a code that is too long. 0 if there is no such code."""
    first, at, is_dc = entry >> 32 & 0xFFFF, codes + (entry >> 48), length == DC_BITS
    while length <= 16:
        code, count = top(bits, length), byte_at(codes + length - 1)
        if code - first < count:
            return _entry(code, length, byte_at(at + code - first), bits << length < 0, is_dc)
        first, at, length = first + count << 1, at + count, length + 1
    return 0


@inner_kernel
def entry_for(bits: int, table: int, codes: int, width: int) -> int:
    entry: int = word_at(table + 8 * top(bits, width))
    if rarely(entry >> 16 & 255 == _UNKNOWN):
        return _long_entry(entry, codes, bits, width)
    return entry


@inner_kernel
def _look_up(bits: int, place: int, table: int, codes: int) -> tuple[int, int]:
    """Stores one or two coefficients. Returns their bits, and the last one's address."""
    at = table + 8 * top(bits, AC_BITS)
    step = byte_at(at + 2)
    if rarely(step == _UNKNOWN):
        entry = _long_entry(word_at(at), codes, bits, AC_BITS)
        used, step, bias = entry & 255, entry >> 16 & 255, entry >> 48
    else:
        put_short(place + 8 * step, short_at(at + 4))
        used, step, bias = byte_at(at), byte_at(at + 3), short_at(at + 6)
    put_short(place + 8 * step, top(bits, used) + bias)
    return used, place + 8 * step


@inner_kernel
def _read(reader: Reader, queue: int, junk: int, table: int, codes: int) -> tuple[Reader, int]:
    """Two look-ups. At its block's end, a reader takes the next from the queue."""
    position, end, place = reader
    bits = bits_at(position)
    used, place = _look_up(bits, place, table, codes)
    position += used
    used, place = _look_up(bits << (used & 63), either(position >= end, junk, place), table, codes)
    position += used
    is_done = position >= end
    position = either(is_done, word_at(queue), position)
    end = either(is_done, word_at(queue + 8), end)
    place = either(is_done, word_at(queue + 16), place)
    return (position, end, place), either(is_done, queue + 24, queue)


@kernel
def read_blocks(queue: int, count: int, table: int, codes: int) -> None:
    """Stores the AC coefficients that are not 0, of blocks whose codes are known to be sound.

    A look-up waits for the last one's length, so several readers take turns. The queue has `count`
    of them, and then READERS idle ones, whose end is 0.
    """
    last = queue + 24 * count
    junk = word_at(last + 16)
    a = b = c = word_at(last), 0, junk
    while True:
        a, queue = _read(a, queue, junk, table, codes)
        b, queue = _read(b, queue, junk, table, codes)
        c, queue = _read(c, queue, junk, table, codes)
        if queue >= last:
            queue = last
            if not a[1] | b[1] | c[1]:
                return
