"""Reads a TIFF's first page. Pillow misreads some kinds of samples, and fills in missing strips."""

import io
import re
import struct
from typing import Any

from PIL import Image, ImageOps, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample
from batchwell_service.data.imaging.formats.deflate import inflate
from batchwell_service.data.imaging.formats.libjpeg import decode_jpeg
from batchwell_service.data.imaging.formats.settings import pillow_setting
from batchwell_service.data.imaging.jpeg import read_jpeg_header
from batchwell_service.data.imaging.levels import decode_with_opencv, raw_by_opencv, to_eight_bits
from batchwell_service.data.imaging.limits import check_size

SIGNATURES = tuple(TiffImagePlugin.PREFIXES)
_BIG, _BIG_AND_BIG_ENDIAN = b"II+\0", b"MM\0+"
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation(?:=["']|>)([1-8])""")
# The tags that bear on pixels. Pillow gives up at a fault in any other.
_NEEDED = {
    *(*range(256, 260), 262, 266, 273, 274, 277, 278, 279, 284),  # size, samples and strips
    *(292, 293, 317, 347, *range(512, 522)),  # settings of compressions
    *(320, 332, 338, 339, *range(529, 533), Tag.InterColorProfile),  # colours
    *range(322, 326),  # tiles
}
_UNCOMPRESSED, _JPEG, _DEFLATE = 1, 7, (8, 32946)
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_KINDS = {_UNSIGNED: "integers", _SIGNED: "signed integers", _FLOAT: "floats"}
_ALPHA = 2  # an extra sample that is not multiplied into the colours


class Tiff:
    def __init__(self, data: bytes) -> None:
        self._data, xmp = _without_metadata(data)
        file = io.BytesIO(self._data)
        self._tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(16 if data[:4] == _BIG else 8))
        file.seek(self._tags.next)
        self._tags.load(file)
        self._stored = self._number(Tag.ImageWidth, 0), self._number(Tag.ImageLength, 0)
        is_turned = self._tags.get(Tag.Orientation) in (5, 6, 7, 8)
        self.size = self._stored[::-1] if is_turned else self._stored  # as `load` gives it
        found = Tag.Orientation not in self._tags and _XMP_ORIENTATION.search(xmp)
        self.orientation = int(found[1]) if found else 1  # what is left to do after `load`
        self.channels = self._number(Tag.SamplesPerPixel, 1)
        self._bits = self._number(Tag.BitsPerSample, 1)
        self._kind = self._number(Tag.SampleFormat, _UNSIGNED)
        self._colours = self._number(Tag.PhotometricInterpretation, _WHITE_IS_ZERO)
        self._compression = self._number(Tag.Compression, _UNCOMPRESSED)
        self._is_planar = self._number(Tag.PlanarConfiguration, 1) == 2
        self._planes = self.channels if self._is_planar else 1

    def load(self) -> Image.Image:
        """Turned as its orientation tag says."""
        self._check_pieces()
        if self._kind == _FLOAT or self._bits >= 32:
            image = self._load_deep()
        else:
            image = self._load_shallow()
            if not image.mode.startswith("I"):
                return image
            image = to_eight_bits(image)
        is_inverted = self._tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
        image = ImageOps.invert(image) if is_inverted else image
        image.info["icc_profile"] = self._tags.get(Tag.InterColorProfile)
        return image

    def deep_values(self) -> Array | None:
        """The numbers of a grey picture with more than 8 bits, unscaled and turned as by `load`."""
        if self._bits in (1, 8) or self._colours == _PALETTE:
            return None
        self._check_pieces()
        if self.channels > 1 or self._bits not in (16, 32, 64):
            raise BadSample(
                f"it has {self.channels} channels of {self._bits} bits; save it as grey, with 8, "
                "16 or 32 bits"
            )
        return raw_by_opencv(self._data)

    def _load_deep(self) -> Image.Image:
        """Pillow reads only grey ones, and swaps the bytes or the signs of some."""
        is_grey = self.channels == 1 and self._colours in (_WHITE_IS_ZERO, _GREY)
        has_alpha = self.channels == 4 and self._number(Tag.ExtraSamples, _ALPHA) == _ALPHA
        is_rgb = self._colours == _RGB and (self.channels == 3 or has_alpha)
        depths = (32, 64) if self._kind == _FLOAT else (32,)
        if self._bits not in depths or self._planes > 1 or not (is_grey or is_rgb):
            raise self._unsupported()
        return decode_with_opencv(self._data)

    def _load_shallow(self) -> Image.Image:
        # Nothing says which signed value is black, and Pillow loses a second plane's alpha.
        if self._kind == _SIGNED or self._planes == 2:
            raise self._unsupported()
        try:
            # Without libtiff, Pillow takes planes for 8 bits deep.
            with pillow_setting(TiffImagePlugin, "READ_LIBTIFF", self._is_planar):
                image = TiffImagePlugin.TiffImageFile(io.BytesIO(self._data))
        except SyntaxError:
            raise self._unsupported() from None
        image.load()
        return image

    def _unsupported(self) -> BadSample:
        channels = f"{self.channels} {'separate planes' if self._planes > 1 else 'channels'}"
        return BadSample(
            f"a TIFF with {'one channel' if self.channels == 1 else channels} of {self._bits}-bit "
            f"{_KINDS.get(self._kind, 'numbers')} (photometric {self._colours}, compression "
            f"{self._compression}) is not supported; save it as grey or RGB, with 8 or 16 bits"
        )

    def _check_pieces(self) -> None:
        """That every strip or tile is there. libtiff counts the bytes that compressed ones give."""
        (width, height), tags = self._stored, self._tags
        wide = self._number(Tag.TileWidth, width)
        tall = self._number(Tag.TileLength, self._number(Tag.RowsPerStrip, 0) or height)
        starts = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets) or ()
        lengths = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts) or ()
        most_rows = self._number(Tag.TileLength, height)
        check_size(wide, most_rows, self.channels, self._data)  # a tile may exceed the picture
        across, down = -(-width // wide), -(-height // tall)
        count = across * down * self._planes
        if len(starts) < count and Tag.JpegIFOffset not in tags:
            raise BadSample(f"the TIFF is cut short (it has {len(starts)} of {count} strips)")
        row_bytes = -(-wide * self._bits * self.channels // self._planes // 8)
        for number, (start, length) in enumerate(zip(starts[:count], lengths, strict=False)):
            rows = min(tall, height - number // across % down * tall)
            is_short = False
            if self._compression == _UNCOMPRESSED and self._colours != _YCBCR:
                length = length or (len(self._data) if count == 1 else 0)  # some writers give none
                is_short = min(length, len(self._data) - start) < rows * row_bytes
            elif self._compression == _JPEG:
                is_short = self._rows_of_jpeg(self._data[start : start + length]) < rows
            elif self._compression in _DEFLATE:  # libtiff may stop before the checksum
                piece = memoryview(self._data)[start : start + length]
                is_short = not inflate([piece], 2 * row_bytes * min(tall, most_rows)).is_whole
            if is_short:
                raise BadSample(f"the TIFF is damaged or cut short (strip {number + 1} of {count})")

    def _rows_of_jpeg(self, piece: bytes) -> int:
        """libtiff paints on after libjpeg's warnings."""
        if tables := self._tags.get(Tag.JPEGTables):
            piece = tables[:-2] + piece[2:]
        if not (header := read_jpeg_header(piece)):
            return 0
        most = max(*self._stored, self._number(Tag.TileWidth, 0), self._number(Tag.TileLength, 0))
        if header.components != 2 and header.width * header.height <= most * most:
            decode_jpeg(piece, header, scale=1 if header.is_lossless else 8)
        return header.height

    def _number(self, tag: int, default: int) -> int:
        value: Any = self._tags.get(tag, default)
        return int(value[0] if isinstance(value, tuple | bytes) else value)


def _without_metadata(data: bytes) -> tuple[bytes, bytes]:
    """With a first directory of the needed tags, and no next one. And its XMP packet."""
    if data.startswith(_BIG_AND_BIG_ENDIAN):  # Pillow takes it for a classic TIFF
        raise BadSample("a big-endian BigTIFF is not supported; save it little-endian, or as a PNG")
    order = "<" if data.startswith(b"II") else ">"
    offset, counter = (struct.Struct(order + kind) for kind in ("QQ" if data[:4] == _BIG else "IH"))
    size = 4 + 2 * offset.size
    (start,) = offset.unpack_from(data, offset.size)
    first = start + counter.size
    if first > len(data) or (end := first + size * counter.unpack_from(data, start)[0]) > len(data):
        raise BadSample("the TIFF is damaged or cut short (its directory is missing)")
    entries = [data[at : at + size] for at in range(first, end, size)]
    kept, xmp = [], b""
    for entry in entries:
        tag, _, length, at = struct.unpack(f"{order}2H2{offset.format[1]}", entry)
        if tag in _NEEDED:
            kept.append(entry)
        elif tag == TiffImagePlugin.XMP:
            xmp = data[at : at + length]
    directory = b"".join([counter.pack(len(kept)), *kept, bytes(offset.size)])
    view = memoryview(data)
    return b"".join([view[:start], directory, view[start + len(directory) :]]), xmp
