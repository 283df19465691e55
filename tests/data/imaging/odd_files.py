"""PNGs and TIFFs that Pillow would not write."""

import struct
import zlib

import numpy as np

_TIFF_KINDS = {"u": 1, "i": 2, "f": 3}


def chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def raw_png(width, height, rows, bits=8, colours=2, is_interlaced=False, before=b"", after=b""):
    """`rows` need not be as many as `height`. `before` and `after` the pixels come more chunks."""
    header = struct.pack(">IIBBxxB", width, height, bits, colours, is_interlaced)
    pixels = zlib.compress(b"".join(b"\0" + bytes(row) for row in rows))
    parts = chunk(b"IHDR", header), before, chunk(b"IDAT", pixels), after, chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def raw_tiff(values, in_planes=False, is_compressed=False, tags=None):
    """Of (H, W, C) values, in their byte order. `tags` are added, or replace the right ones."""
    (height, width, channels), order = values.shape, values.dtype.str[0].replace("|", "<")
    strips = [each.tobytes() for each in (values.transpose(2, 0, 1) if in_planes else [values])]
    strips = [zlib.compress(each) for each in strips] if is_compressed else strips
    lengths = [len(each) for each in strips]
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * channels,
        259: [8 if is_compressed else 1],
        262: [2 if channels > 2 else 1],
        273: np.cumsum([8, *lengths[:-1]]).tolist(),
        277: [channels],
        278: [height],
        279: lengths,
        284: [2 if in_planes else 1],
        339: [_TIFF_KINDS[values.dtype.kind]] * channels,
        **({338: [2]} if channels % 2 == 0 else {}),
        **(tags or {}),
    }
    body, entries = b"".join(strips), []
    for tag, numbers in sorted(tags.items()):
        place = numbers[0] if len(numbers) == 1 else 8 + len(body)
        entries.append(struct.pack(f"{order}HHII", tag, 4, len(numbers), place))
        body += struct.pack(f"{order}{len(numbers)}I", *numbers)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)
