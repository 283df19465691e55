"""A file of any format as Arrow's record batches."""

import contextlib
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.columns import TEXT, as_column, from_values, joined
from batchwell_service.data.scanning import reading_in_parallel
from batchwell_service.sources.annotations import CaptionOptions
from batchwell_service.sources.tabular.delimited import read_delimited
from batchwell_service.sources.tabular.file import TableFile, find_column
from batchwell_service.sources.tabular.inference import typed
from batchwell_service.sources.tabular.json_lines import read_json_lines

_ROWS_AT_ONCE = 1 << 16
_BUFFER_BYTES = 1 << 20


@contextlib.contextmanager
def reading(file: TableFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        # Arrow reports damage as an OSError too, but with no number and in its own words.
        is_outage = getattr(error, "errno", None) or file.where in str(error)
        if is_outage and not isinstance(error, pa.ArrowException):
            raise
        raise InvalidInput(
            f"{file.where} cannot be read as {file.format} ({' '.join(str(error).split())[:200]}); "
            "copy it again, or correct the option 'path'"
        ) from None


class Table(ABC):
    schema: pa.Schema

    def __init__(self, file: TableFile) -> None:
        self.file = file

    @abstractmethod
    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """They have at least these columns."""

    def place(self, row: int) -> str:
        return f"{self.file.where}, row {row + 1}"

    def feature(self, column: str) -> dict[str, Any]:
        """What Hugging Face's datasets noted of a column, such as its `_type` and its `names`."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return dict(
                json.loads(self.schema.metadata[b"huggingface"])["info"]["features"][column]
            )
        return {}


class ParquetTable(Table):
    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        self.metadata = None
        with self.opened() as parquet:
            self.metadata, self.schema = parquet.metadata, parquet.schema_arrow

    @contextlib.contextmanager
    def opened(self) -> Iterator[pq.ParquetFile]:
        """It holds a page of a column at a time, and reads no byte of another."""
        with reading(self.file), self.file.open(reads_ahead=False) as content:
            yield pq.ParquetFile(
                content,
                metadata=self.metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
            )

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with self.opened() as parquet:
            yield from parquet.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)


class ArrowTable(Table):
    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        with self.opened() as content:
            self.schema = pa.ipc.open_stream(content).schema

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """At the start of its stream of messages."""
        file, is_mapped = self.file, not self.file.store.is_remote
        with reading(file), pa.memory_map(file.where) if is_mapped else file.open() as content:
            content.seek(8 if content.read(6) == b"ARROW1" else 0)
            yield content

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with self.opened() as content:
            yield from pa.ipc.open_stream(content)


class TextTable(Table):
    """One that is all in memory."""

    def __init__(self, file: TableFile, table: pa.Table, lines: Sequence[int]) -> None:
        super().__init__(file)
        self.schema, self._table, self._lines = table.schema, table, lines

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        yield from self._table.to_batches(_ROWS_AT_ONCE)

    def place(self, row: int) -> str:
        return f"{self.file.where}, line {self._lines[row]}" if self._lines else super().place(row)


def open_tables(
    files: Sequence[TableFile],
    options: CaptionOptions,
    known: Collection[str],
    texts: Collection[str],
) -> list[Table]:
    """Of one format. `known` names mark a header, and the columns in `texts` never hold numbers."""
    kind = files[0].format
    if kind in ("Parquet", "Arrow"):
        table_type = ParquetTable if kind == "Parquet" else ArrowTable
        return list(reading_in_parallel(table_type, files, files[0].store.is_remote))
    if kind == "JSON lines":
        tables = [_json_table(file, options.encoding) for file in files]
        whole, lines = _concatenated(tables), list[Sequence[int]]([()] * len(files))
    else:
        read = [read_delimited(file, options.encoding, options.separator, known) for file in files]
        tables, lines = [each.table for each in read], [each.lines for each in read]
        whole = _typed_together(tables, texts, read[0].separator)
    starts = itertools.accumulate(map(len, tables), initial=0)
    parts = map(whole.slice, starts, map(len, tables))
    return list(map(TextTable, files, parts, lines))


def _json_table(file: TableFile, encoding: str) -> pa.Table:
    records, parts = (record for record, _ in read_json_lines(file, encoding)), []
    while some := list(itertools.islice(records, _ROWS_AT_ONCE)):
        keys = dict.fromkeys(key for record in some for key in record)
        parts.append(pa.table({key: from_values([r.get(key) for r in some]) for key in keys}))
    return _concatenated(parts)


def _concatenated(tables: Sequence[pa.Table]) -> pa.Table:
    """A column that some lack is empty there."""
    names = dict.fromkeys(name for table in tables for name in table.column_names)

    def part(table: pa.Table, name: str) -> Any:
        return table[name] if name in table.column_names else as_column(pa.nulls(len(table)))

    return pa.table({name: joined([part(table, name) for table in tables]) for name in names})


def _typed_together(tables: list[pa.Table], texts: Collection[str], separator: str) -> pa.Table:
    """All files decide a column's type together, and the first spells its name."""
    spelt = tables[0].column_names
    whole = _concatenated(
        [t.rename_columns([find_column([n], spelt) or n for n in t.column_names]) for t in tables]
    )
    columns = {name: whole[name].cast(TEXT) for name in whole.column_names}
    return pa.table(
        {n: it if find_column(texts, [n]) else typed(it, separator) for n, it in columns.items()}
    )
