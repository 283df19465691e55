"""Brings samples of more than 8 bits to 0..255, as a viewer does. Pillow's own conversion clips."""

import cv2
import numpy as np
from PIL import ExifTags, Image

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample

_WHITE_OF_16_BITS = 65535
_OVERSHOOT = 0.25  # of floats, as resizing or sharpening leaves it
_VALUES_AT_ONCE = 1 << 20


def to_eight_bits(image: Image.Image) -> Image.Image:
    """For Pillow's grey modes I, I;16 and F. Raises BadSample."""
    values = np.asarray(image)
    if image.format == "PPM" and image.mode == "I":  # Pillow has scaled it to 16 bits
        values = values.astype(np.uint16)
    is_12_bit = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,)
    grey = _scaled(values, 4095 if is_12_bit else _WHITE_OF_16_BITS)
    if (clear := image.info.get("transparency")) is None:
        return Image.fromarray(grey)
    return Image.fromarray(np.dstack([grey, (values != clear) * np.uint8(255)]))


def raw_by_opencv(data: bytes) -> Array:
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise BadSample("its pixels are damaged, or compressed in a way that is not supported")
    return values


def decode_with_opencv(data: bytes, white: int = _WHITE_OF_16_BITS) -> Image.Image:
    """For deep grey, RGB and RGBA pictures that Pillow misreads. `white` is that of integers."""
    pixels = _scaled(raw_by_opencv(data), white)
    return Image.fromarray(
        pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.ndim == 3 else pixels
    )


def _scaled(values: Array, white: int) -> Array:
    if values.dtype.kind == "f":
        white, low, high = 1, np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
            raise _unknown_white(f"floats from {low:g} to {high:g}")
    elif values.itemsize > 2 and values.any():  # programs often keep 16 bits in 32
        low, high = values.min(), values.max()
        if low < 0 or not 255 < high <= white:
            raise _unknown_white(f"32-bit integers from {low} to {high}")
    flat, levels = values.reshape(-1), np.empty(values.size, np.uint8)
    for start in range(0, len(flat), _VALUES_AT_ONCE):
        part = slice(start, start + _VALUES_AT_ONCE)
        levels[part] = np.clip(np.nan_to_num(flat[part] * (255 / white)) + 0.5, 0, 255)
    return levels.reshape(values.shape)


def _unknown_white(samples: str) -> BadSample:
    return BadSample(
        f"its samples are {samples}, and nothing says which value is white; use floats from 0 to "
        "1, or 8 or 16 bits"
    )
