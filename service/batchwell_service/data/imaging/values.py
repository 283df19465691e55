"""Decodes pictures whose pixels are values and not light: masks of ids, and depth maps."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.data.imaging.decode import Decoded, decode_image
from batchwell_service.data.imaging.formats import tiff
from batchwell_service.data.imaging.formats.png import SIGNATURE as _PNG
from batchwell_service.data.imaging.limits import check_size
from batchwell_service.data.imaging.opening import open_image

Colors = Mapping[int, tuple[int, int, int]]  # by id
_BITS, _COLOR_TYPE = 24, 25  # their places in a PNG


def is_lossy(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8") or data[8:16] == b"WEBPVP8 "


def decode_values(data: bytes, as_colors: bool = False) -> Array:
    """Upright, as the file holds them: (H, W), or (H, W, 3) RGB. A palette gives its indices."""
    if data.startswith(b"\xff\xd8"):
        return decode_image(data).upright()[..., ::-1]
    with open_image(data) as (opened, orientation):
        check_size(opened.width, opened.height, opened.channels, data)
        values = tiff.Tiff(data).deep_values() if data.startswith(tiff.SIGNATURES) else None
        if values is None:
            values = values_of(opened.load(), as_colors)
    if data.startswith(_PNG):
        bits, is_grey = data[_BITS], data[_COLOR_TYPE] == 0
        if bits == 16 and not is_grey:
            raise BadSample("it has several channels of 16 bits; save it as 16-bit grey")
        if bits in (2, 4) and is_grey and not as_colors:  # Pillow stretches these to 8 bits
            values = values // (255 // (2**bits - 1))
    return Decoded(values, orientation).upright()


def values_of(image: Image.Image, as_colors: bool = False) -> Array:
    if image.mode == "1":
        return np.asarray(image.convert("L"), np.uint8) // np.uint8(1 if as_colors else 255)
    if len(image.getbands()) == 1 and not (as_colors and image.mode == "P"):
        values = np.asarray(image)
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    colors = np.asarray(image.convert("RGBA"))
    if np.ptp(colors[..., 3]) and not np.ptp(colors[..., :3], axis=(0, 1)).any():
        return colors[..., 3]  # all that it shows
    return colors[..., :3]


def one_channel(values: Array) -> Array | None:
    """None for colours that are not all grey."""
    if values.ndim == 2:
        return values
    return values[..., 0] if (values == values[..., :1]).all() else None


def ids_by_color(values: Array, colors: Colors, takes_nearest: bool) -> Array:
    if values.dtype != np.uint8:
        raise InvalidInput(f"it holds {values.dtype} values, which are no colours; remove 'colors'")
    weights = np.array([1 << 16, 1 << 8, 1], np.int32)
    codes = values.astype(np.int32) * weights.sum() if values.ndim == 2 else values @ weights
    listed, ids = np.array(list(colors.values()), np.int32), np.array(list(colors), np.int32)
    # A mask is mostly long runs of one colour, so only their first pixels are looked up.
    starts = np.flatnonzero(np.diff(codes.ravel(), prepend=-1))
    found, places = np.unique(codes.ravel()[starts], return_inverse=True)
    rgb = found[:, None] // weights % 256
    distances = np.abs(rgb[:, None] - listed).sum(axis=2)
    if not takes_nearest and len(unlisted := rgb[distances.min(axis=1) > 0]):
        raise BadSample(f"it has the colour {unlisted[0].tolist()}, which 'colors' does not list")
    runs = ids[distances.argmin(axis=1)][places]
    return np.repeat(runs, np.diff(starts, append=codes.size)).reshape(codes.shape)
