"""Reads CSV and TSV as spreadsheets save them, into columns of text."""

import contextlib
import csv
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.columns import TEXT
from batchwell_service.sources.formats import has_image_suffix, suffix_of
from batchwell_service.sources.tabular.file import TableFile, find_column

_SEPARATORS = ",;\t|"
_LINES_LOOKED_AT, _ROWS_AT_ONCE = 200, 1 << 16
_MOST_CHARACTERS = 1 << 26  # in a cell
Row = tuple[int, list[str]]  # its first line, and its cells
_TOTAL = re.compile(r"(Grand )?(Totals?|TOTALS?|Sum|SUM):?")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")


class Delimited(NamedTuple):
    table: pa.Table  # an empty cell is null
    lines: Sequence[int]  # where each row begins
    separator: str


class _Misquoted(InvalidInput):
    pass


def read_delimited(
    file: TableFile, encoding: str, separator: str | None, known: Collection[str]
) -> Delimited:
    """The `known` names of columns help to find the separator and the header."""
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CHARACTERS))
    head = list(itertools.islice(file.lines(encoding), _LINES_LOOKED_AT))
    if head and (hint := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):  # Excel's
        head[0], separator = "\n", separator or hint[1]
    separator = separator or _separator(head, suffix_of(file.name), known)

    def read(has_quoting: bool) -> Delimited:
        lines = itertools.chain(head, itertools.islice(file.lines(encoding), len(head), None))
        return _read(file, _rows(lines, separator, file.where, has_quoting), head, separator, known)

    try:
        return read(has_quoting=True)
    except _Misquoted:
        if separator != "\t":
            raise
        return read(has_quoting=False)  # in many a TSV, a quote is a character like any other


def _read(
    file: TableFile, rows: Iterator[Row], head: list[str], separator: str, known: Collection[str]
) -> Delimited:
    first = list(itertools.islice(rows, _LINES_LOOKED_AT // 2))
    if not first:
        raise InvalidInput(f"{file.where} is empty; fill it or remove it")
    at = _header_place(first, known)
    header, width = first[at][1], max(len(cells) for _, cells in first[at:])
    _check_header(header, f"{file.where}, line {first[at][0]}", known)
    names = [name or f"column_{place + 1}" for place, name in enumerate(header)]
    if width > len(names) and _trailing_names(head, separator, header) >= width:
        names += [f"column_{place + 1}" for place in range(len(names), width)]
    # Joined files repeat their header.
    body = (row for row in itertools.chain(first[at + 1 :], rows) if row[1] != header)
    starts, parts = array("q"), [pa.schema(dict.fromkeys(names, TEXT)).empty_table()]
    while some := list(itertools.islice(body, _ROWS_AT_ONCE)):
        for line, cells in some:
            if len(cells) > len(names):
                raise InvalidInput(
                    f"{file.where}, line {line} has {len(cells)} cells under {len(names)} names; "
                    f"put text that holds {separator!r} in double quotes, or set 'separator'"
                )
            starts.append(line)
            cells += [""] * (len(names) - len(cells))
        columns = zip(*(cells for _, cells in some), strict=True)
        parts.append(
            pa.table([pa.array([c or None for c in each], TEXT) for each in columns], names)
        )
    table = pa.concat_tables(parts)
    if len(table) > 1 and _is_sum(table.slice(len(table) - 1).to_pylist()[0].values()):
        raise InvalidInput(
            f"{file.where}, line {starts[-1]} looks like a total of the rows above it; remove it"
        )
    is_blank = {name: table[name].null_count == len(table) for name in names if name not in header}
    return Delimited(table.drop_columns([n for n in is_blank if is_blank[n]]), starts, separator)


def _is_sum(cells: Iterable[str | None]) -> bool:
    first, *others = filter(None, cells)
    return bool(_TOTAL.fullmatch(first) and others) and all(map(_NUMBER.fullmatch, others))


def _trailing_names(head: list[str], separator: str, header: list[str]) -> int:
    """The header's cells, with the empty ones at its end."""
    with contextlib.suppress(csv.Error):
        for cells in csv.reader(head, delimiter=separator, skipinitialspace=True):
            if _trimmed(cells) == header:
                return len(cells)
    return len(header)


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip().removeprefix("\ufeff") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _rows(
    lines: Iterable[str], separator: str, where: str, has_quoting: bool = True
) -> Iterator[Row]:
    """Those that are not empty."""
    reader = csv.reader(
        lines,
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quotechar='"' if has_quoting else None,
    )
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and separator == "\t" and any("\t" in each for each in cells):
                raise csv.Error("a quoted cell holds whole rows")
            if (cells := _trimmed(cells)) and not (len(cells) == 1 and cells[0].startswith("```")):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _Misquoted(
            f"{where}, line {line} cannot be read ({error}); put a cell that begins with a double "
            "quote in double quotes, and double those inside it"
        ) from None


def _separator(head: list[str], suffix: str, known: Collection[str]) -> str:
    """The one that sets off a known name, or else gives most rows the same number of cells."""

    def merit(separator: str) -> tuple[bool, int, int]:
        rows: list[Row] = []
        with contextlib.suppress(InvalidInput):  # the head may end inside a quoted cell
            rows.extend(_rows(head, separator, "", has_quoting=True))
        header = rows[_header_place(rows, known)][1] if rows else []
        alike = sum(len(cells) == len(header) > 1 for _, cells in rows)
        return find_column(known, header) is not None, alike, len(header)

    return max(("\t" if suffix == "tsv" else "") + _SEPARATORS, key=merit)


def _header_place(rows: list[Row], known: Collection[str]) -> int:
    """A title above it has fewer cells than most rows, or an empty line below it."""
    usual = Counter(len(cells) for _, cells in rows[1:] or rows).most_common(1)[0][0]

    def is_named(cells: list[str]) -> bool:
        return len(cells) > 1 and find_column(known, cells) is not None

    at = next(at for at, (_, cells) in enumerate(rows) if len(cells) >= usual or is_named(cells))
    (line, cells), *later = rows[at : at + 2]
    is_title = not is_named(cells) and any(n > line + 1 and is_named(each) for n, each in later)
    return at + is_title


def _check_header(names: list[str], where: str, known: Collection[str]) -> None:
    has_file = any(has_image_suffix(name) for name in names)
    if find_column(known, names) is None and (has_file or all(map(_NUMBER.fullmatch, names))):
        raise InvalidInput(
            f"{where} holds {', '.join(names[:3])!r:.80}, which are no names of columns; add a "
            "header above it, such as image,label"
        )
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise InvalidInput(f"{where} names the column {name!r} twice; rename one")
