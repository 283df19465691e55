"""Refuses a picture by its header, before it costs memory."""

from batchwell.wire.errors import BadSample

MAX_PIXELS = 150_000_000
_ALWAYS_READ = 40_000_000  # a blank A4 page at 600 dpi is smaller
# Pixels for each byte of a file: a little more than a blank PNG has, the densest that it can be.
_DENSEST_GREY, _DENSEST_COLOUR = 10_000, 600


def check_size(width: int, height: int, channels: int, file: bytes) -> None:
    pixels = width * height
    if pixels > MAX_PIXELS:
        raise BadSample(f"{width}x{height} pixels are over the limit of {MAX_PIXELS:,}")
    densest = _DENSEST_GREY if channels == 1 else _DENSEST_COLOUR
    if pixels > max(_ALWAYS_READ, densest * len(file)):
        is_png = file.startswith(b"\x89PNG")
        doubt = "" if is_png else " or all but blank; if it is sound, save it as a PNG"
        raise BadSample(
            f"it declares {width}x{height} pixels in only {len(file):,} bytes, so it is "
            f"damaged{doubt}"
        )
