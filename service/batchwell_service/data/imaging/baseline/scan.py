"""Turns a scan's coded data into pixels, a row of units at a time so that it stays in cache."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import address_of, kernel
from batchwell_service.data.imaging.baseline.huffman import TABLE_ENTRIES, fill_table, read_blocks
from batchwell_service.data.imaging.baseline.idct import BLOCKS, blocks_to_pixels
from batchwell_service.data.imaging.baseline.layout import Layout
from batchwell_service.data.imaging.baseline.pixels import to_bgr
from batchwell_service.data.imaging.lanes import Lanes, inlined
from batchwell_service.data.imaging.picture import Box

_MOST_BYTES_OF_A_BLOCK = 65 * 4 + 16  # wrong data are noticed only after each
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
def _route(
    tall: int,
    wide: int,
    left: int,
    tables: Array,
    codes: Array,
    levels: Array,
    groups: Array,
    routes: Array,
) -> None:
    """For a row of units, with the block at `left` first in a group."""
    number = 0
    for column in range(len(routes) // (tall * wide + 2)):
        for strip in range(tall + 2):
            component = max(strip - tall + 1, 0)
            kind, across = (2, 1) if component else (0, wide)
            for part in range(across):
                x = (column + -left % BLOCKS) * across + part
                at = strip * groups.strides[0] + x // BLOCKS * groups.strides[1] + x % BLOCKS * 2
                routes[number, 0] = address_of(tables) + kind * tables.strides[0]
                routes[number, 1] = address_of(codes) + kind * codes.strides[0]
                routes[number, 2] = address_of(levels) + 2 * component
                routes[number, 3] = address_of(groups) + at
                number += 1


@kernel
def _transform_row(
    groups: Array, first: int, count: int, steps: Array, pixels: int, stride: int
) -> None:
    for group in range(count):
        source = groups.ctypes.data + (first + group) * groups.strides[0]
        blocks_to_pixels(source, steps.ctypes.data, pixels + 8 * BLOCKS * group, stride)


@kernel
def _read_rows(
    stream: Array,
    ends: Array,
    interval: int,
    routes: Array,
    levels: Array,
    groups: Array,
    steps: Array,
    geometry: tuple[int, int, int, int, int, int],
    luma: Array,
    chroma: Array,
    filled: Box,
    picture: Array,
) -> bool:
    tall, wide, rows, top, bottom, left = geometry
    blocks = tall * wide + 2
    position, finished, converted, unread = 0, 0, 0, interval * blocks
    for row in range(rows):
        if row == top:  # a transform clears what it takes, and there has been none
            for at in range(groups.size):
                groups.flat[at] = 0
        done = 0
        while done < len(routes):
            count, end = min(unread, len(routes) - done), 8 * ends[finished]
            route = address_of(routes) + done * routes.strides[0]
            position = read_blocks(address_of(stream), position, end, route, count)
            done, unread = done + count, unread - count
            if position < 0:
                return False
            if not unread or (row == rows - 1 and done == len(routes)):
                if position <= end - 8:
                    return False
                position, finished, unread = end, finished + 1, interval * blocks
                levels[0] = levels[1] = levels[2] = 0
        for strip in range(tall + 2 if top <= row < bottom else 0):
            if strip < tall:
                component, across, stride = 0, wide, luma.shape[1]
                pixels = address_of(luma) + 8 * ((row - top) % 2 * tall + strip) * stride
            else:
                component, across, stride = strip - tall + 1, 1, chroma.shape[2]
                pixels = address_of(chroma) + 8 * ((row - top) % 2) * stride
                pixels += (component - 1) * chroma.strides[0]
            first, count = -(-left // BLOCKS) * across, stride // (8 * BLOCKS)
            _transform_row(groups[strip], first, count, steps[component], pixels, stride)
        if top <= row < bottom:  # a last line may have to wait for the chroma below it
            end = 8 * tall * (row + 1 - top) - (tall - 1 if row + 1 < bottom else 0)
            to_bgr(luma, chroma, tall, wide, filled, (converted, end), picture)
            converted = end
    return True


@kernel
def _fill_tables(codes: Array, tables: Array) -> bool:
    is_sound = True
    for number in range(len(tables)):
        is_sound &= fill_table(codes[number], tables[number], number % 2 == 0)
    return is_sound


def read_scan(data: bytes, layout: Layout, wanted: Box, filled: Box, picture: Array) -> bool:
    """Fills the `wanted` units of the picture, whose pixels are `filled`. False for wrong data.

    Every unit is read, so that whether a file is damaged never depends on the crop.
    """
    (tall, wide), (rows, columns), (top, left, bottom, right) = (
        layout.sampling,
        layout.units,
        wanted,
    )
    coded, interval = np.frombuffer(data, np.uint8)[layout.start :], layout.restart_interval
    stream = np.empty(len(coded) + _MOST_BYTES_OF_A_BLOCK, np.uint8)
    ends = np.empty(-(-rows * columns // interval), np.int64)
    tables = np.empty((4, TABLE_ENTRIES), np.int64)
    if not (_unstuff(coded, stream, ends) and _fill_tables(layout.codes, tables)):
        return False
    # Coefficients, for each row of blocks in a row of units, in groups of BLOCKS blocks.
    groups = np.empty((tall + 2, (columns // BLOCKS + 2) * wide, 65, BLOCKS), np.int16)
    routes, levels = np.empty((columns * (tall * wide + 2), 4), np.int64), np.zeros(3, np.int16)
    _route(tall, wide, left, tables, layout.codes, levels, groups, routes)

    width = 8 * BLOCKS * -(-(right - left) // BLOCKS)
    planes = np.empty((16 * tall, width * wide), np.uint8), np.empty((2, 16, width), np.uint8)
    steps = layout.steps.astype(np.int16).repeat(BLOCKS, axis=1)
    geometry = tall, wide, rows, top, bottom, left
    return _read_rows(
        stream, ends, interval, routes, levels, groups, steps, geometry, *planes, filled, picture
    )
