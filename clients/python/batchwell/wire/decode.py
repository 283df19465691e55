"""Decodes a batch's body as its frames arrive. Nothing that the sender declares is trusted."""

import collections
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import lz4.block
import numpy as np
from msgpack import ExtType

from batchwell.wire import batch
from batchwell.wire.batch import Array, BadRow, Envelope, Normalization, Origin, Tensor
from batchwell.wire.errors import WireError
from batchwell.wire.frames import MAX_PAYLOAD, Buffer, unpack_map

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

_LZ4_MAX_RATIO = 255
_MAX_NAMES_BYTES = 16 << 10
_MAX_FACTOR = 1e18  # a product of two still fits a float32
_CHUNK = 1 << 17  # elements normalised at a time, so that the second pass stays in cache
_SMALL_PLANES = 1 << 16  # elements of several planes at a time, since each step has a fixed cost


class _Body:
    """Reads across the payloads of consecutive frames."""

    def __init__(self, payloads: Iterator[memoryview]) -> None:
        self._payloads = payloads
        self._rest = memoryview(b"")

    def pieces(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self._rest:
                payload = next(self._payloads, None)
                if payload is None:
                    raise WireError("a batch is shorter than its header says")
                self._rest = payload
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            yield piece

    def take(self, size: int) -> Buffer:
        """Like a piece, it is to be used before more is read."""
        if size <= len(self._rest):
            piece, self._rest = self._rest[:size], self._rest[size:]
            return piece
        joined = bytearray()
        for piece in self.pieces(size):
            joined += piece
        return joined

    def finish(self) -> None:
        if self._rest or next(self._payloads, None) is not None:
            raise WireError("a batch is longer than its header says")


class _Layout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    codec: str
    normalization: Normalization | None
    host: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@functools.lru_cache(64)
def _named_tuple(names: bytes) -> Any:
    if len(names) > _MAX_NAMES_BYTES:
        raise WireError(f"a named tuple has {len(names)} bytes of names")
    name, *fields = names.decode().split(" ")
    define: Any = collections.namedtuple  # it accepts only identifiers
    made = define(name, fields, rename=True)
    made.__reduce__ = lambda self: (_make_tuple, (names, list(self)))  # no module holds the class
    return made


def _make_tuple(names: bytes, values: list[Any]) -> Any:
    return _named_tuple(names)(*values) if names else tuple(values)


def _resolve(tree: Any, tensors: list[Tensor]) -> Any:
    if isinstance(tree, dict):
        return {key: _resolve(value, tensors) for key, value in tree.items()}
    if isinstance(tree, list):
        if tree and isinstance(tree[0], ExtType) and tree[0].code == batch.TUPLE_EXTENSION:
            return _make_tuple(tree[0].data, [_resolve(value, tensors) for value in tree[1:]])
        return [_resolve(value, tensors) for value in tree]
    if not isinstance(tree, ExtType):
        return tree
    if tree.code == batch.TUPLE_EXTENSION:
        raise WireError("a tuple's mark stands elsewhere than at the start of a list")
    if tree.code != batch.TENSOR_EXTENSION or len(tree.data) != batch.UINT32.size:
        raise WireError(f"a batch holds the unknown msgpack extension {tree.code}")
    return tensors[int.from_bytes(tree.data, "little")]


def decode_batch(
    payloads: Iterator[memoryview],
    frame_count: int,
    normalize: bool = True,
    allocate: Allocate = np.empty,
) -> Envelope:
    """Every tensor in the tree is a Tensor, which keeps a normalization that was not applied."""
    body = _Body(payloads)
    (header_size,) = batch.UINT32.unpack(body.take(batch.UINT32.size))
    if header_size > batch.MAX_HEADER_BYTES:
        raise WireError(f"a batch claims a header of {header_size} bytes")
    header = unpack_map(body.take(header_size))
    try:
        layouts = [_layout(description) for description in header["tensors"]]
        _check_sizes(layouts, frame_count)
        tensors = [_read_tensor(body, layout, normalize, allocate) for layout in layouts]
        body.finish()
        if len(header["rows"]) != len(header["valid"]):
            raise WireError("a batch's rows and valid differ in length")
        return Envelope(
            rows=[int(row) for row in header["rows"]],
            valid=[bool(flag) for flag in header["valid"]],
            bad=[_bad_row(bad) for bad in header["bad"]],
            tree=_resolve(header["tree"], tensors),
            origins=[
                (list(path), Origin(str(name), dict(facts)))
                for path, name, facts in header.get("origins", ())
            ]
            or (),
        )
    except (LookupError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise WireError(f"a batch has a malformed header ({error!r})") from None


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(value, change) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(value, change) for value in tree]
    if isinstance(tree, tuple):
        values = (map_leaves(value, change) for value in tree)
        return getattr(tree, "_make", tuple)(values)
    return change(tree)


def _bad_row(fields: dict[str, Any]) -> BadRow:
    return BadRow(int(fields["row"]), str(fields["name"]), str(fields["reason"]))


def _layout(description: dict[str, Any]) -> _Layout:
    dtype, shape, codec = description["dtype"], tuple(description["shape"]), description["codec"]
    if dtype not in batch.DTYPES or codec not in ("raw", *batch.CODECS):
        raise WireError(f"a tensor has the unknown dtype or codec {dtype!r:.40}, {codec!r:.40}")
    if len(shape) > 32 or not all(type(side) is int and side >= 0 for side in shape):
        raise WireError("a tensor has a malformed shape")
    normalization = None
    if "mean" in description:
        mean, std = ([float(value) for value in description[key]] for key in ("mean", "std"))
        is_finite = all(abs(x) < _MAX_FACTOR for x in (*mean, *std, *(1 / each for each in std)))
        if dtype != "uint8" or not len(mean) == len(std) == shape[-3] or not is_finite:
            raise WireError("a tensor has a malformed normalisation")
        normalization = Normalization(mean, std)
    host = bool(description.get("host"))
    return _Layout(np.dtype(dtype).newbyteorder("<"), shape, codec, normalization, host)


def _check_sizes(layouts: list[_Layout], frame_count: int) -> None:
    claimed = sum(layout.nbytes for layout in layouts)
    least_sent = sum(
        layout.nbytes // (_LZ4_MAX_RATIO if layout.codec == "lz4" else 1) for layout in layouts
    )
    if claimed > batch.MAX_BATCH_BYTES or least_sent > frame_count * MAX_PAYLOAD:
        raise WireError(f"a batch of {frame_count} frames claims {claimed} bytes of tensors")


def _read_tensor(body: _Body, layout: _Layout, normalize: bool, allocate: Allocate) -> Tensor:
    size = layout.nbytes
    pieces = _inflate(body, size) if layout.codec == "lz4" else body.pieces(size)
    if normalize and layout.normalization:
        images = allocate(layout.shape, np.dtype(np.float32))
        _normalize_into(images, pieces, layout.normalization)
        return Tensor(images, host=layout.host)
    array = allocate(layout.shape, np.dtype(layout.dtype.name))
    flat, filled = array.reshape(-1).view(np.uint8), 0
    for piece in pieces:
        flat[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
        filled += len(piece)
    return Tensor(array, normalization=layout.normalization, host=layout.host)


def _inflate(body: _Body, size: int) -> Iterator[memoryview]:
    while size:
        raw_size, packed_size = batch.BLOCK_SIZES.unpack(body.take(batch.BLOCK_SIZES.size))
        if not 0 < raw_size <= min(size, batch.MAX_BLOCK_BYTES) or packed_size > 2 * raw_size + 16:
            raise WireError("a compressed block has impossible sizes")
        try:
            block = lz4.block.decompress(body.take(packed_size), uncompressed_size=raw_size)
        except lz4.block.LZ4BlockError:
            raise WireError("a compressed block is corrupt") from None
        if len(block) != raw_size:
            raise WireError("a compressed block is shorter than it claims")
        size -= raw_size
        yield memoryview(block)


def scale_and_offset(normalization: Normalization) -> tuple[Array, Array]:
    """Per channel, such that x * scale + offset is the normalised image."""
    mean, std = np.array(normalization.mean), np.array(normalization.std)
    return (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)


def _normalize_into(
    images: Array, pieces: Iterator[memoryview], normalization: Normalization
) -> None:
    plane_size, channels = images.shape[-2] * images.shape[-1], images.shape[-3]
    most = max(_SMALL_PLANES // max(plane_size, 1), 1)
    most = min(most, math.prod(images.shape[:-2]))
    channel_of = np.arange(most + channels)[:, None] % channels  # a step may begin with any
    scales, offsets = (each[channel_of] for each in scale_and_offset(normalization))
    flat, filled, has_offsets = images.reshape(-1), 0, offsets.any()
    for piece in pieces:
        pixels = np.frombuffer(piece, np.uint8)
        while len(pixels):
            plane, within = divmod(filled, plane_size)
            length = min(len(pixels), plane_size - within, _CHUNK)
            lines = min(len(pixels) // length, most) if length == plane_size else 1
            count, first = lines * length, plane % channels
            flat[filled : filled + count] = pixels[:count]
            target = flat[filled : filled + count].reshape(lines, length)
            target *= scales[first : first + lines]
            if has_offsets:
                target += offsets[first : first + lines]
            pixels, filled = pixels[count:], filled + count
