"""A file of any format as JSON objects."""

from collections.abc import Iterator
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.sources.annotations import CaptionOptions
from batchwell_service.sources.tabular.file import TableFile, find_column
from batchwell_service.sources.tabular.json_lines import read_json_lines

FILE_NAMES = ("file_name", "image_file_name")


def columns_in(parquet: TableFile) -> list[str]:
    from batchwell_service.sources.tabular.tables import ParquetTable

    return list(ParquetTable(parquet).schema.names)


def records_of(file: TableFile, options: CaptionOptions) -> Iterator[tuple[dict[str, Any], str]]:
    """Each row, and its place. Columns that mean something are spelt as the options spell them."""
    if file.format == "JSON lines":  # whose rows need not be alike
        yield from read_json_lines(file, options.encoding)
        return
    from batchwell_service.data.columns import retyped
    from batchwell_service.sources.tabular.tables import open_tables, reading

    texts = [*FILE_NAMES, *options.caption_fields]
    known = [*texts, options.label_field or "label", "image_id"]
    (table,) = open_tables([file], options, known, texts)
    columns, row = table.schema.names, 0
    spellings = {find_column([name], columns): name for name in known}
    names = [spellings.get(column, column) for column in columns]
    for batch in table.batches(columns):
        with reading(file):
            plain = [each.cast(retyped(each.type, for_sending=True)) for each in batch.columns]
        for name, column in zip(names, plain, strict=True):
            if "binary" in str(column.type):
                raise InvalidInput(
                    f"{file.where} holds bytes in {name!r}; use a source of type table"
                )
        for values in zip(*(column.to_pylist() for column in plain), strict=True):
            yield dict(zip(names, values, strict=True)), table.place(row)
            row += 1
