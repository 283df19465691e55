"""Valid JPEGs that no ordinary encoder writes: any prefix code, and any way to end a block."""

import struct

import numpy as np

_SAMPLINGS = [(1, 1), (1, 2), (2, 2)]
_END_OF_BLOCK, _SIXTEEN_ZEROS = 0x00, 0xF0
_DC_SYMBOLS = list(range(12))
# libjpeg takes any other run without a value for an end of block too.
_AC_SYMBOLS = [run << 4 | size for run in range(16) for size in range(11)]


def odd_jpeg(rng, loudness=700, sampling=None):
    """A block's AC coefficients add up to `loudness` at most, so that no inverse DCT overflows."""
    tall, wide = sampling or _SAMPLINGS[rng.integers(3)]
    height, width = rng.integers(32, 100, 2).tolist()
    units = -(-height // (8 * tall)) * -(-width // (8 * wide))
    interval = int(rng.choice([0, 0, 1, 2, 7, units - 1, units, units + 1]))
    luma, chroma = rng.integers(4, size=2).tolist()
    tables = {n: _code(rng, _DC_SYMBOLS) for n in {luma, chroma}}
    tables |= {16 | n: _code(rng, _AC_SYMBOLS) for n in {luma, chroma}}
    frame = struct.pack(">BHHB", 8, height, width, 3)
    parts = [
        b"\xff\xd8",
        _segment(0xDB, b"".join(bytes([n, *rng.integers(1, 3, 64)]) for n in range(3))),
        _segment(0xC1, frame + bytes([1, wide << 4 | tall, 2, 2, 0x11, 0, 3, 0x11, 1])),
        _segment(0xC4, b"".join(_described(number, code) for number, code in tables.items())),
        _segment(0xDD, struct.pack(">H", interval)),
        _segment(0xDA, bytes([3, 1, 17 * luma, 2, 17 * chroma, 3, 17 * chroma, 0, 63, 0])),
    ]
    for number, first in enumerate(range(0, units, interval or units)):
        bits, levels = [], [0, 0, 0]
        for component in ([0] * tall * wide + [1, 2]) * min(interval or units, units - first):
            table, level = chroma if component else luma, int(rng.integers(-300, 300))
            bits.append(_symbol(tables[table], 0, level - levels[component]))
            bits.extend(_block(rng, tables[16 | table], loudness))
            levels[component] = level
        text = "".join(bits)
        text += "1" * (-len(text) % 8)
        parts.append(int(text, 2).to_bytes(len(text) // 8).replace(b"\xff", b"\xff\0"))
        parts.append(bytes([0xFF, 0xD0 + number % 8]))
    return b"".join(parts[:-1]) + b"\xff\xd9"


def _segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _code(rng, symbols):
    """Each symbol's bits. The symbols that `_block` favours often get the shortest."""
    favoured = [_END_OF_BLOCK, _SIXTEEN_ZEROS, 0x01, 0x02, 0x11, 0x09] if rng.integers(2) else []
    order = sorted(rng.permutation(symbols).tolist(), key=lambda symbol: symbol not in favoured)
    room, lengths, least = (1 << 16) - 1 - len(order), {}, int(rng.choice([1, 1, 1, 4, 10, 16]))
    for symbol in order:
        length = min(least + int(rng.geometric(0.35)) - 1, 16)
        while (1 << 16 - length) - 1 > room:
            length += 1
        lengths[symbol], room = length, room - (1 << 16 - length) + 1
    code, used = {}, 0
    for symbol in sorted(lengths, key=lengths.get):
        code[symbol] = f"{used:016b}"[: lengths[symbol]]
        used += 1 << 16 - lengths[symbol]
    return code


def _described(number, code):
    counts = np.bincount([len(bits) for bits in code.values()], minlength=17)[1:]
    return bytes([number, *counts, *code])


def _symbol(code, run, value):
    size = abs(value).bit_length()
    bits = f"{value - (value < 0) & (1 << size) - 1:0{size}b}" if size else ""
    return code[run << 4 | size] + bits


def _block(rng, code, loudness):
    place, end = 0, (0, 5, 62, 63, 63)[rng.integers(5)]
    for run, size, share, kind in rng.random((63, 4)).tolist():
        if place >= end:
            break
        if kind < 0.1 and place + 16 <= end:
            place += 16
            yield code[_SIXTEEN_ZEROS]
            continue
        run = min(int(16 * run**4), end - place - 1)
        value = max(min(int(2 ** (10 * size**3)), loudness), 1)
        place, loudness = place + run + 1, loudness - value
        yield _symbol(code, run, value if share < 0.5 else -value)
    if place < 63:
        yield code[_END_OF_BLOCK if rng.random() < 0.9 else int(rng.integers(15)) << 4]
