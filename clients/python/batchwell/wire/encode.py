"""Turns an envelope into the pieces of its body, copying no raw tensor."""

from collections.abc import Iterator, Sequence
from typing import Any

import lz4.block
import msgpack
import numpy as np

from batchwell.wire import batch
from batchwell.wire.batch import Array, DictOf, Envelope, Packed, Tensor, TupleOf
from batchwell.wire.errors import InvalidInput

# Small enough that the decoder's allocator recycles a block's memory and finds it in cache.
BLOCK_BYTES = 256 << 10


def encode_batch(envelope: Envelope) -> list[memoryview]:
    descriptions: list[dict[str, Any]] = []
    pieces: list[memoryview] = []
    decoded_bytes = 0

    def reference(value: Any) -> Any:
        nonlocal decoded_bytes
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, TupleOf):
            names = " ".join(value.names).encode()
            return [msgpack.ExtType(batch.TUPLE_EXTENSION, names), *value.values]
        if not isinstance(value, Tensor | np.ndarray):
            raise InvalidInput(f"a batch cannot hold a {type(value).__name__}; use arrays or lists")
        tensor = value if isinstance(value, Tensor) else Tensor(value)
        parts = tensor.data if isinstance(tensor.data, list) else [tensor.data]
        descriptions.append(_describe(tensor, parts))
        decoded_bytes += sum(part.nbytes for part in parts)
        if decoded_bytes > batch.MAX_BATCH_BYTES:
            raise InvalidInput("a batch is over the limit of 2 GiB; lower batch_size")
        for part in parts:
            if isinstance(part, Packed):
                pieces.append(part.blocks)
                continue
            for raw in map(_little_endian_bytes, _runs(part)):
                pieces.extend(_blocks(raw) if tensor.codec == "lz4" else [raw])
        return msgpack.ExtType(batch.TENSOR_EXTENSION, batch.UINT32.pack(len(descriptions) - 1))

    # The packer reaches `tensors` when the tree has filled it.
    fields = {
        "rows": envelope.rows,
        "valid": envelope.valid,
        "bad": [bad._asdict() for bad in envelope.bad],
        "tree": envelope.tree,
        "tensors": descriptions,
    }
    if origins := list(_origins(envelope.tree, [])):
        fields["origins"] = origins
    header = msgpack.packb(fields, default=reference, unicode_errors="surrogateescape")
    if len(header) > batch.MAX_HEADER_BYTES:
        raise InvalidInput("a batch's strings and lists are over 64 MiB; lower batch_size")
    return [memoryview(batch.UINT32.pack(len(header)) + header), *pieces]


def _origins(tree: Any, path: list[Any]) -> Iterator[list[Any]]:
    if isinstance(tree, DictOf | Tensor | TupleOf) and tree.origin:
        yield [path, *tree.origin]
    values = tree.values if isinstance(tree, TupleOf) else tree
    if isinstance(values, dict | list | tuple):
        for key, part in values.items() if isinstance(values, dict) else enumerate(values):
            if type(part) not in (str, int, float):
                yield from _origins(part, [*path, key])


def _describe(tensor: Tensor, parts: Sequence[Array | Packed]) -> dict[str, Any]:
    first = parts[0]
    if first.dtype.name not in batch.DTYPES:
        raise InvalidInput(f"a batch cannot hold arrays of dtype {first.dtype}")
    if any(part.shape != first.shape or part.dtype != first.dtype for part in parts):
        raise InvalidInput("arrays of different shapes or dtypes cannot be stacked")
    shape = [len(parts), *first.shape] if isinstance(tensor.data, list) else list(first.shape)
    codec = "lz4" if isinstance(first, Packed) else tensor.codec
    description: dict[str, Any] = {"dtype": first.dtype.name, "shape": shape, "codec": codec}
    if tensor.normalization:
        if first.dtype != np.uint8 or shape[-3:-2] != [len(tensor.normalization.mean)]:
            raise InvalidInput(
                f"images of dtype {first.dtype} and shape {shape} cannot be normalised; keep "
                f"them uint8, with {len(tensor.normalization.mean)} channels"
            )
        description |= tensor.normalization._asdict()
    if tensor.host:
        description["host"] = True
    return description


def _runs(array: Array) -> list[Array]:
    """An image whose planes are just in another order need not be copied."""
    is_reordered = array.ndim == 3 and len(array) == 3 and not array.flags.c_contiguous
    return list(array) if is_reordered else [array]


def _little_endian_bytes(array: Array) -> memoryview:
    if array.dtype.char == "B" and array.flags.c_contiguous and array.size:
        return array.data.cast("B")
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    return flat.view(np.uint8).data


def _blocks(raw: memoryview) -> Iterator[memoryview]:
    for start in range(0, len(raw), BLOCK_BYTES):
        block = raw[start : start + BLOCK_BYTES]
        packed = lz4.block.compress(block, store_size=False)
        yield memoryview(batch.BLOCK_SIZES.pack(len(block), len(packed)) + packed)
