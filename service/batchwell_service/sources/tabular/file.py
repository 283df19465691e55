"""A file of rows, its format, and the names of its columns."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from batchwell_service.base.spelling import folded
from batchwell_service.base.text import read_lines
from batchwell_service.data.storage import Entry, Store
from batchwell_service.sources.formats import suffix_of

FORMATS = {
    **dict.fromkeys(["parquet", "pq"], "Parquet"),
    **dict.fromkeys(["arrow", "feather"], "Arrow"),
    **dict.fromkeys(["csv", "tsv", "txt"], "CSV"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "JSON lines"),
}


class TableFile(NamedTuple):
    store: Store
    name: str
    entry: Entry

    @property
    def where(self) -> str:
        return self.store.where(self.name)

    @property
    def format(self) -> str | None:
        return FORMATS.get(suffix_of(self.name))

    def open(self, reads_ahead: bool = True) -> BinaryIO:
        return self.store.open(self.name, self.entry.size, reads_ahead)

    def lines(self, encoding: str) -> Iterator[str]:
        # In one request, since a web server need not serve ranges.
        content = self.open() if self.store.can_list else io.BytesIO(self.store.read(self.name)[0])
        return read_lines(content, self.where, encoding)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", folded(name))


def find_column(wanted: Iterable[str], columns: Iterable[str]) -> str | None:
    """The first that is there, in any case, and with a space for an underscore or without."""
    names = list(columns)
    for name in wanted:
        alike = (each for each in names if _plain(each) == _plain(name))
        if (found := name if name in names else next(alike, None)) is not None:
            return found
    return None
