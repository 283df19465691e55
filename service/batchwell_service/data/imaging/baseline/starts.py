"""Finds where each block's codes lie, and so checks all of them, without decoding any but the DC.

A code can be looked up only once the last one's length is known, which leaves a processor mostly
waiting. So four walkers go through quarters of the data in turns. Three of them begin at a guess,
but a walk through Huffman codes soon falls into step. What they find counts from where the true
walk meets them at the start of a unit, so a bad guess costs only time.
"""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import address_of, inner_kernel, kernel
from batchwell_service.data.imaging.baseline import huffman
from batchwell_service.data.imaging.baseline.huffman import AC_BITS, DC_BITS, ENDS, bits_at, top
from batchwell_service.data.imaging.baseline.layout import CODES_BYTES
from batchwell_service.data.imaging.lanes import (
    Lanes,
    byte_at,
    either,
    inlined,
    put_word,
    rarely,
    short_at,
    word_at,
)

_LEAP_BITS = 12
_FULL = 64  # coefficients. As a step, it stands for a code that is too long.
_WALKERS = 4
_LEAST_BITS, _MOST_BITS = 1 << 10, 1 << 16  # of a walker's share
_MOST_BLOCKS = 3 << 10  # that a walker notes

# A bit's address, the coefficients so far, the blocks so far, and the offset of the next table.
Walker = tuple[int, int, int, int]
# The addresses of the order of tables, the leaps, huffman.py's tables, and the codes.
Guides = tuple[int, int, int, int]


@inlined
def _signed_byte(address: Lanes) -> Lanes:
    return address.load(np.int8)


@inner_kernel
def _fill_leaps(codes: Array, width: int, is_dc: bool, narrower: Array, table: Array) -> None:
    """An entry holds the bits, and above them the steps, of all symbols that its index shows.

    `narrower` has the AC's table of each width w from 2**w on.
    """
    at, filled = 16, 0
    for length in range(1, width + 1):
        for symbol in codes[at : at + codes[length - 1]]:
            used, ends = length + (symbol & 15), huffman.is_end(symbol, is_dc)
            own = (ENDS if ends else (symbol >> 4) + 1) << 8 | used
            count = 1 << (0 if ends else max(width - used, 0))
            for _ in range((1 << width - length) // count):
                run, rests = table[filled:], narrower[count:]
                for index in range(count):
                    both = own + rests[index]
                    run[index] = own if both & _FULL << 8 else both
                filled += count
        at += codes[length - 1]
    table[filled : 1 << width] = _FULL << 8


@inner_kernel
def _symbol(bits: int, kind: int, guides: Guides) -> int:
    table, codes = guides[2] + 8 * huffman.TABLE_ENTRIES * kind, guides[3] + CODES_BYTES * kind
    return huffman.entry_for(bits, table, codes, AC_BITS if kind & 1 else DC_BITS)


@inner_kernel
def _walk(walker: Walker, found: int, guides: Guides) -> Walker:
    """Notes the start of block n at `found[n]`. After wrong data, it starts again from block 0."""
    position, before, block, table = walker
    bits = bits_at(position)
    at = guides[1] + table + 2 * top(bits, _LEAP_BITS)
    used, count = byte_at(at), before + _signed_byte(at + 1)  # negative at the block's end
    if rarely(count & _FULL):  # the block may end amid these symbols, so take one
        entry = _symbol(bits, table >> _LEAP_BITS + 1, guides)
        used, count = entry >> 8 & 63, before + (entry >> 16 & 255) // huffman.STEP
        if not entry or count > _FULL:
            put_word(found, position + 1)
            return position + 1, 0, 0, 0
        count = -1 if count == _FULL or entry >> 8 & ENDS else count
    # A second leap, unless the block has ended or may end amid it.
    at = guides[1] + (table | 2 << _LEAP_BITS) + 2 * top(bits << (used & 63), _LEAP_BITS)
    position, further = position + used, count + _signed_byte(at + 1)
    stays = count & ENDS | further & _FULL
    position, count = either(stays, position, position + byte_at(at)), either(stays, count, further)
    put_word(found + 8 * block + 8, position)
    following = block - (count >> 63)
    return position, max(count, 0), following, short_at(guides[0] + 2 * (block + following))


@kernel
def _guess(start: int, end: int, guesses: Array, counts: Array, guides: Guides) -> None:
    share = min((end - start) // _WALKERS, _MOST_BITS)
    for number in range(_WALKERS):
        guesses[number, 0] = start + number * share
    a, b = (start, 0, 0, 0), (start + share, 0, 0, 0)
    c, d = (start + 2 * share, 0, 0, 0), (start + 3 * share, 0, 0, 0)
    found, row, end = address_of(guesses), 8 * (_MOST_BLOCKS + 1), start + _WALKERS * share
    while True:
        room = (end - max(a[0], b[0], c[0], d[0])) // (2 * huffman.MOST_BITS)
        turns = min(room, _MOST_BLOCKS - max(a[2], b[2], c[2], d[2]))
        if not turns:
            break
        for _ in range(turns):
            a, b = _walk(a, found, guides), _walk(b, found + row, guides)
            c, d = _walk(c, found + 2 * row, guides), _walk(d, found + 3 * row, guides)
    counts[0], counts[1], counts[2], counts[3] = a[2], b[2], c[2], d[2]


@inner_kernel
def unpacked(block: int) -> tuple[int, int, int]:
    """The first bit of its AC's codes in the stream, their count, and its DC."""
    return block >> 27, block >> 16 & 0x7FF, block & 0xFFFF


@inner_kernel
def _note(found: int, block: int, origin: int, kind: int, level: int, guides: Guides) -> int:
    """Packs the block whose start and end are at `found`. Returns the component's new DC."""
    position = word_at(found)
    bits = bits_at(position)
    entry = _symbol(bits, kind, guides)
    level = level + int(top(bits, entry)) + (entry >> 48) & 0xFFFF
    ac = position + (entry & 255)
    put_word(block, ac - origin << 27 | word_at(found + 8) - ac << 16 | level)
    return level


@inner_kernel
def _find_in_interval(
    origin: int, start: int, end: int, unit: int, guides: Guides, guesses: Array, blocks: Array
) -> bool:
    counts, true_walk = guesses[_WALKERS + 1], address_of(guesses[_WALKERS])
    position, walker, guessed = start, _WALKERS, 0
    at = last = luma = blue = red = 0  # from `at` to `last`, a walker's starts of whole units
    for block in range(address_of(blocks), address_of(blocks) + 8 * len(blocks), 8 * unit):
        while at >= last or word_at(at) < position:  # on to the first start that is not behind
            if at < last:
                at += 8 * unit
                continue
            walker += 1
            if walker >= _WALKERS:
                if position == guessed or end - position < _WALKERS * _LEAST_BITS:
                    break
                _guess(position, end, guesses, counts, guides)
                walker, guessed = 0, position
            at = address_of(guesses[walker])
            last = at + 8 * (counts[walker] - unit + 1)
        found = at
        if at >= last or word_at(at) != position:
            found, true = true_walk, (position, 0, 0, 0)
            put_word(found, position)
            while true[2] < unit:
                true = _walk(true, found, guides)
                if not true[1] | true[2] or true[0] > end:
                    return False
        chroma = 8 * (unit - 2)
        for offset in range(0, chroma, 8):
            luma = _note(found + offset, block + offset, origin, 0, luma, guides)
        blue = _note(found + chroma, block + chroma, origin, 2, blue, guides)
        red = _note(found + chroma + 8, block + chroma + 8, origin, 2, red, guides)
        position = word_at(found + 8 * unit)
    return position > end - 8


@kernel
def _find(
    stream: Array,
    ends: Array,
    interval: int,
    codes: Array,
    tables: Array,
    leaps: Array,
    order: Array,
    guesses: Array,
    blocks: Array,
) -> bool:
    for kind in range(4):
        if not huffman.fill_table(codes[kind], tables[kind], kind % 2 == 0):
            return False
    for kind in (1, 3):
        for width in range(_LEAP_BITS):
            _fill_leaps(codes[kind], width, False, leaps[4], leaps[4, 1 << width :])
        for each in (kind - 1, kind):
            _fill_leaps(codes[each], _LEAP_BITS, each != kind, leaps[4], leaps[each])
    guides = address_of(order), address_of(leaps), address_of(tables), address_of(codes)
    origin, unit, flat = 8 * address_of(stream), blocks.shape[2], blocks.reshape(-1)
    for number in range(len(ends)):
        start, end = origin + 8 * (ends[number - 1] if number else 0), origin + 8 * ends[number]
        own = flat[number * interval * unit : (number + 1) * interval * unit]
        if not _find_in_interval(origin, start, end, unit, guides, guesses, own):
            return False
    return True


def _order(unit: int) -> Array:
    """By the sum of a walker's blocks before and after a leap, the offset of its next table."""
    kinds = [1, 0] * (unit - 3) + [1, 2, 3, 2, 3, 0]
    return np.resize(np.array(kinds, np.uint16) << _LEAP_BITS + 1, 2 * _MOST_BLOCKS)


_ORDERS = {unit: _order(unit) for unit in (3, 4, 6)}


def find_blocks(
    stream: Array, ends: Array, interval: int, codes: Array, tables: Array, blocks: Array
) -> bool:
    """Fills huffman.py's `tables`, and `blocks` by row and unit. False for wrong data."""
    leaps = np.empty((5, 1 << _LEAP_BITS), np.uint16)
    # The last two rows are for the true walk, and for each walker's count.
    guesses = np.empty((_WALKERS + 2, _MOST_BLOCKS + 1), np.int64)
    order = _ORDERS[blocks.shape[2]]
    return _find(stream, ends, interval, codes, tables, leaps, order, guesses, blocks)
