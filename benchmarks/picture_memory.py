"""The peak memory of a process that decodes one picture of 12,000 x 12,000 pixels.

python -m benchmarks.picture_memory
"""

import io
import struct
import subprocess
import sys
import zlib
from collections.abc import Iterator

from PIL import Image

SIDE = 12_000
_DECODE = """
import re, sys
from batchwell import BadSample
from batchwell_service.data.imaging.decode import decode_image
try:
    decode_image(sys.stdin.buffer.read())
    result = "read"
except BadSample:
    result = "bad sample"
peak = re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]
print(f"{result} | {int(peak) * 1024 / 1e6:.0f} MB")
"""


def png(rows: int, bits: int, channels: int) -> bytes:
    packer, row = zlib.compressobj(), bytes(1 + SIDE * bits * channels // 8)
    pixels = b"".join(packer.compress(row) for _ in range(rows)) + packer.flush()
    header = struct.pack(">IIBB3x", SIDE, SIDE, bits, channels - 1)
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    framed = ((len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def enlarged(kind: str, layout: str) -> bytes:
    """A small picture whose header claims more."""
    file = io.BytesIO()
    Image.new("RGB", (33, 33), "teal").save(file, kind)
    return file.getvalue().replace(struct.pack(layout, 33, 33), struct.pack(layout, SIDE, SIDE), 1)


def files() -> Iterator[tuple[str, bytes]]:
    yield "RGB PNG with 2 rows", png(2, 8, 3)
    for kind, layout in (("JPEG", ">HH"), ("GIF", "<HH"), ("WEBP", "<HH"), ("AVIF", ">II")):
        yield f"small {kind} with a false size", enlarged(kind, layout)
    yield "whole 1-bit PNG", png(SIDE, 1, 1)
    yield "whole RGB PNG", png(SIDE, 8, 3)


def main() -> None:
    print("| file | bytes | result | peak memory |\n|---|---|---|---|")
    for name, data in files():
        run = subprocess.run(
            [sys.executable, "-c", _DECODE], input=data, stdout=subprocess.PIPE, check=True
        )
        print(f"| {name} | {len(data):,} | {run.stdout.decode().strip()} |", flush=True)


if __name__ == "__main__":
    main()
