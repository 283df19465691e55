"""Writes the wire's LZ4 blocks, with matches only for long runs of one byte or one float32.

That is all there is to gain in padded pictures and sparse targets, and it is found at the speed
of a copy, where LZ4's own search takes ten times as long.
"""

import numpy as np

from batchwell.wire.batch import Array, Packed
from batchwell.wire.encode import BLOCK_BYTES
from batchwell_service.data.compiled import address_of, inner_kernel, kernel
from batchwell_service.data.imaging.lanes import Lanes, byte_at, inlined, put_word

_STEP, _PERIOD = 32, 4
_SIZES_BYTES = 8  # before each block
_LEAST_MATCH, _LITERAL_TAIL, _LONG = 4, 12, 15  # from LZ4's block format


def pack_runs(array: Array) -> Packed:
    """Takes a little-endian array whose planes, along the first axis, may lie in any order."""
    if not array.size:
        return Packed(array.shape, array.dtype, memoryview(b""))
    if array.flags.c_contiguous:
        count, stride = 1, 0
    elif array[0].flags.c_contiguous:
        count, stride = len(array), array.strides[0]
    else:
        return pack_runs(array.copy())
    size = array.nbytes
    blocks = np.empty(size + size // 128 + 2 * _STEP * (count + 1), np.uint8)
    blocks.resize(_pack(array.ctypes.data, stride, count, size // count, blocks), refcheck=False)
    return Packed(array.shape, array.dtype, blocks.data)


@inlined
def _repeats_after(at: Lanes) -> Lanes:
    """How many bytes from here on, up to _STEP, repeat those _PERIOD before them."""
    return at.load(np.uint8, _STEP).first_difference((at - _PERIOD).load(np.uint8, _STEP))


@inlined
def _repeats_before(at: Lanes) -> Lanes:
    own, earlier = ((at - _STEP - back).load(np.uint8, _STEP)[::-1] for back in (0, _PERIOD))
    return own.first_difference(earlier)


@inlined
def _copy_step(source: Lanes, target: Lanes) -> None:
    target.store(source.load(np.uint8, _STEP))


@inlined
def _put_byte(target: Lanes, value: Lanes) -> None:
    target.store(value.to(np.uint8))


@inner_kernel
def _put_length(target: int, length: int) -> int:
    """What does not fit a token's four bits. Returns the next address, as the others here do."""
    rest = length - _LONG
    while rest >= 0:
        _put_byte(target, min(rest, 255))
        target, rest = target + 1, rest - 255
    return target


@inner_kernel
def _put_literals(target: int, source: int, count: int, match: int) -> int:
    _put_byte(target, min(count, _LONG) << 4 | min(match, _LONG))
    target = _put_length(target + 1, count)
    whole = count if match else count - count % _STEP  # a step may reach into a match
    for at in range(0, whole, _STEP):
        _copy_step(source + at, target + at)
    for at in range(whole, count):
        _put_byte(target + at, byte_at(source + at))
    return target + count


@inner_kernel
def _put_block(target: int, source: int, size: int) -> int:
    written, at, last = source, source + _PERIOD + _STEP, source + size - _LITERAL_TAIL - _STEP
    while at <= last:
        if _repeats_after(at) < _STEP:
            at += _STEP
            continue
        start = max(at - _repeats_before(at), written)
        while at <= last and _repeats_after(at) == _STEP:
            at += _STEP
        if at <= last:
            at += _repeats_after(at)
        match = at - start - _LEAST_MATCH
        target = _put_literals(target, written, start - written, match)
        _put_byte(target, _PERIOD)
        _put_byte(target + 1, 0)
        target, written = _put_length(target + 2, match), at
    return _put_literals(target, written, source + size - written, 0)


@kernel
def _pack(address: int, stride: int, count: int, length: int, blocks: Array) -> int:
    first = target = address_of(blocks)
    for plane in range(count):
        for start in range(0, length, BLOCK_BYTES):
            size = min(length - start, BLOCK_BYTES)
            end = _put_block(target + _SIZES_BYTES, address + plane * stride + start, size)
            put_word(target, size | end - target - _SIZES_BYTES << 32)
            target = end
    return int(target - first)
