"""Copies a table's columns into its index, a batch at a time, and learns what they hold."""

import collections
import mmap
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from batchwell.wire.batch import Array
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.columns import is_number, retyped
from batchwell_service.data.index_cache import scans_cache_dir, unwritable


class Profile:
    """A digest of the values, whatever batches they came in, and the forms that they have."""

    def __init__(self) -> None:
        self._digests: dict[Any, Any] = collections.defaultdict(xxhash.xxh3_128)
        self._lengths: dict[tuple[str, ...], set[int]] = collections.defaultdict(set)
        self._has_gaps: set[tuple[str, ...]] = set()

    def add(self, path: tuple[str, ...], values: pa.Array) -> None:
        kind, digests = values.type, self._digests
        digests[*path, "valid"].update(values.is_valid().to_numpy(zero_copy_only=False))
        if values.null_count:
            self._has_gaps.add(path)
            values = values.drop_null()
        if not len(values):
            return
        if pa.types.is_struct(kind):
            for field, part in zip(kind, values.flatten(), strict=True):
                self.add((*path, field.name), part)
        elif pa.types.is_large_list(kind):
            lengths = pc.list_value_length(values).to_numpy()
            digests[*path, "lengths"].update(lengths)
            self._lengths[path].update((int(lengths.min()), int(lengths.max())))
            self.add((*path, ""), values.flatten())
        elif kind in (pa.large_string(), pa.large_binary()):
            starts, data = byte_spans(values)
            digests[*path, "lengths"].update(np.diff(starts))
            digests[path].update(data[starts[0] : starts[-1]])
        elif pa.types.is_boolean(kind):
            digests[path].update(values.to_numpy(zero_copy_only=False))
        else:
            width = kind.byte_width
            digests[path].update(
                values.buffers()[1].slice(values.offset * width, len(values) * width)
            )

    def digest(self) -> str:
        return fingerprint(sorted((path, each.hexdigest()) for path, each in self._digests.items()))

    def form(self, field: pa.Field) -> str:
        """How `samples` serves it: "stacked", as a list of "arrays", or as a plain "list"."""
        path: tuple[str, ...] = (field.name,)
        kind, is_uneven = retyped(field.type, for_sending=True), False
        while pa.types.is_large_list(kind):
            if path in self._has_gaps or (len(path) > 1 and len(self._lengths[path]) > 1):
                return "list"
            is_uneven |= len(self._lengths[path]) > 1
            path, kind = (*path, ""), kind.value_type
        if not is_number(kind) or (path in self._has_gaps and not pa.types.is_floating(kind)):
            return "list"
        return "arrays" if is_uneven else "stacked"


def byte_spans(values: pa.Array) -> tuple[Array, memoryview]:
    """Of text or bytes: where each value starts and the last ends, and the bytes that hold them."""
    _, offsets, data = values.buffers()
    is_large = values.type in (pa.large_string(), pa.large_binary())
    starts = np.frombuffer(offsets, np.int64 if is_large else np.int32)
    return starts[values.offset : values.offset + len(values) + 1].astype(np.int64), memoryview(
        data or b""
    )


def store_batches(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> tuple[Array, Profile]:
    """The bytes of an Arrow file. They pass through the disk, since they may not fit in memory."""
    profile, folder = Profile(), scans_cache_dir()
    with tempfile.TemporaryFile(dir=folder) as file:
        with pa.ipc.new_file(file, schema) as writer:
            for batch in batches:
                for name, values in zip(schema.names, batch.columns, strict=True):
                    profile.add((name,), values)
                try:
                    writer.write_batch(batch)
                except OSError as error:
                    raise unwritable(folder, error) from None
        file.flush()
        return np.frombuffer(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8
        ), profile


def stored_table(content: Array) -> pa.Table:
    return pa.ipc.open_file(pa.py_buffer(content)).read_all()
