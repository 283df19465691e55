"""Turns a scan's coded data into pixels, a row of units at a time so that it stays in cache."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import address_of, kernel
from batchwell_service.data.imaging.baseline import huffman, starts
from batchwell_service.data.imaging.baseline.huffman import BLOCKS
from batchwell_service.data.imaging.baseline.idct import blocks_to_pixels
from batchwell_service.data.imaging.baseline.layout import Layout
from batchwell_service.data.imaging.baseline.pixels import to_bgr
from batchwell_service.data.imaging.lanes import Lanes, inlined, put_short, word_at
from batchwell_service.data.imaging.picture import Box

_SPARE_BYTES = 16  # are loaded beyond the last code
_FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9
_RUN = 32


@inlined
def _copy_run(source: Lanes, target: Lanes) -> Lanes:
    """Copies _RUN bytes, and returns how many lie before the first 0xFF."""
    run = source.load(np.uint8, _RUN)
    target.store(run)
    return run.find(0xFF)


@kernel
def _unstuff(data: Array, stream: Array, ends: Array) -> bool:
    """Copies the bits without the markers among them, and notes where each interval ends."""
    at = size = interval = 0
    while at + 1 < len(data):
        if at + _RUN < len(data):
            count = _copy_run(data.ctypes.data + at, stream.ctypes.data + size)
            if count == _RUN:
                at, size = at + _RUN, size + _RUN
                continue
            at, size = at + count, size + count
        stream[size] = data[at]
        if data[at] != 0xFF:
            at, size = at + 1, size + 1
        elif data[at + 1] == 0:
            at, size = at + 2, size + 1
        else:
            ends[interval] = size
            if interval == len(ends) - 1:
                return bool(data[at + 1] == _END_OF_IMAGE)
            if data[at + 1] != _FIRST_RESTART + interval % 8:
                return False
            at, interval = at + 2, interval + 1
    return False


@kernel
def _read_rows(
    stream: Array,
    blocks: Array,
    tables: Array,
    codes: Array,
    steps: Array,
    sampling: tuple[int, int],
    wanted: Box,
    filled: Box,
    queue: Array,
    groups: Array,
    luma: Array,
    chroma: Array,
    picture: Array,
) -> None:
    (tall, wide), (top, left, bottom, right) = sampling, wanted
    origin, converted = 8 * address_of(stream), 0
    for row in range(top, bottom):
        for strip in range(tall + 2):
            if strip < tall:
                component, kind, across, first, stride = 0, 1, wide, strip * wide, luma.shape[1]
                pixels = address_of(luma) + 8 * ((row - top) % 2 * tall + strip) * stride
            else:
                component, kind, across, stride = strip - tall + 1, 3, 1, chroma.shape[2]
                first = tall * wide + component - 1
                pixels = address_of(chroma) + 8 * ((row - top) % 2) * stride
                pixels += (component - 1) * chroma.strides[0]
            count, junk = (right - left) * across, address_of(groups[-1])
            line = address_of(blocks[row, left]) + 8 * first
            for x in range(count):
                block = line + (x >> across - 1) * blocks.strides[1] + 8 * (x & across - 1)
                start, length, dc = starts.unpacked(word_at(block))
                place = address_of(groups) + x // BLOCKS * groups.strides[0] + x % BLOCKS * 2
                put_short(place, dc)
                queue[x, 0], queue[x, 1], queue[x, 2] = (
                    origin + start,
                    origin + start + length,
                    place,
                )
            for x in range(count, count + huffman.READERS):
                queue[x, 0], queue[x, 1], queue[x, 2] = origin, 0, junk
            table, its_codes = address_of(tables[kind]), address_of(codes[kind])
            huffman.read_blocks(address_of(queue), count, table, its_codes)
            for group in range(-(-count // BLOCKS)):
                source, target = address_of(groups[group]), pixels + 8 * BLOCKS * group
                blocks_to_pixels(source, address_of(steps[component]), target, stride)
        # A last line may have to wait for the chroma below it.
        end = 8 * tall * (row + 1 - top) - (tall - 1 if row + 1 < bottom else 0)
        to_bgr(luma, chroma, tall, wide, filled, (converted, end), picture)
        converted = end


def read_scan(data: bytes, layout: Layout, wanted: Box, filled: Box, picture: Array) -> bool:
    """Fills the `wanted` units of the picture, whose pixels are `filled`. False for wrong data.

    Every unit's codes are checked, so that whether a file is damaged never depends on the crop.
    """
    (tall, wide), (rows, columns), codes = layout.sampling, layout.units, layout.codes
    coded, interval = np.frombuffer(data, np.uint8)[layout.start :], layout.restart_interval
    stream = np.empty(len(coded) + _SPARE_BYTES, np.uint8)
    ends = np.empty(-(-rows * columns // interval), np.int64)
    tables = np.empty((4, huffman.TABLE_ENTRIES), np.int64)
    blocks = np.empty((rows, columns, tall * wide + 2), np.int64)
    if not (
        _unstuff(coded, stream, ends)
        and starts.find_blocks(stream, ends, interval, codes, tables, blocks)
    ):
        return False
    across = -(-(wanted[3] - wanted[1]) // BLOCKS)
    queue = np.empty((across * wide * BLOCKS + huffman.READERS, 3), np.int64)
    # A row of blocks' coefficients, which a transform clears as it takes them. The last is junk.
    groups = np.zeros((across * wide + 1, huffman.ROWS, BLOCKS), np.int16)
    width = 8 * BLOCKS * across
    planes = np.empty((16 * tall, width * wide), np.uint8), np.empty((2, 16, width), np.uint8)
    steps = layout.steps.astype(np.int16).repeat(BLOCKS, axis=1)
    given = stream, blocks, tables, codes, steps, layout.sampling, wanted, filled
    _read_rows(*given, queue, groups, *planes, picture)
    return True
