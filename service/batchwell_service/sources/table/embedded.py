"""Learns where the pictures lie that are inside a table's files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.sources.table.storing import byte_spans
from batchwell_service.sources.table.unpacking import bytes_of
from batchwell_service.sources.tabular.tables import ArrowTable, ParquetTable


def row_groups(tables: Sequence[ParquetTable], leaf: str) -> tuple[dict[str, Array], Array]:
    """The arrays that `Unpacked` reads, and for each row whether it has bytes."""
    counts, sizes, places, has_bytes = [0], [], [], []
    for file, table in enumerate(tables):
        metadata: Any = table.metadata
        column = [each.path for each in metadata.schema].index(leaf)
        for number in range(metadata.num_row_groups):
            chunk = metadata.row_group(number).column(column)
            rows = metadata.row_group(number).num_rows
            gaps = chunk.statistics.null_count if chunk.statistics else None
            if gaps in (0, rows) or "." not in leaf:  # without a path, a gap is a bad sample anyway
                has_bytes.append(np.full(rows, gaps != rows))
            else:
                parts = bytes_of(table, leaf, number, 64)
                has_bytes += [each.is_valid().to_numpy(zero_copy_only=False) for each in parts]
            if rows:
                counts.append(rows)
                sizes.append(chunk.total_uncompressed_size + 8 * (rows + 1))
                places.append((file, number))
    arrays = {"firsts": np.cumsum(counts), "sizes": np.array(sizes), "places": np.array(places)}
    return {f"groups.{name}": array for name, array in arrays.items()}, np.concatenate(has_bytes)


def spans_in(table: ArrowTable, column: str) -> Array:
    """Each row's start and length in the file. A row without bytes has the length 0."""
    spans = [np.zeros((0, 2), np.int64)]
    with table.opened() as content:
        for message in pa.ipc.MessageReader.open_stream(content):
            if message.type != "record batch":
                continue
            body, values = message.body, _column_in(message, table.schema, column)
            values = values.field("bytes") if pa.types.is_struct(values.type) else values
            starts, data = byte_spans(values)
            offset = values.buffers()[2].address - body.address if len(data) else 0
            if not 0 <= offset <= body.size - len(data):
                raise InvalidInput(
                    f"{table.file.where} is compressed, so no picture in it can be read alone; "
                    "save it without compression, or as Parquet"
                )
            first = content.tell() - body.size + offset
            spans.append(np.stack([first + starts[:-1], np.diff(starts)], axis=1))
    return np.concatenate(spans)


def _column_in(message: pa.Message, schema: pa.Schema, column: str) -> pa.Array:
    """A message cannot be read without its dictionaries, but can as their indices."""
    plain = [
        f.with_type(f.type.index_type) if pa.types.is_dictionary(f.type) else f for f in schema
    ]
    return pa.ipc.read_record_batch(message, pa.schema(plain)).column(column)
