"""Reads a table's pictures: from their own files, by offset from Arrow, or from Parquet."""

import functools

import numpy as np

from batchwell_service.data.index import Index, Scan
from batchwell_service.data.reader import Reader
from batchwell_service.data.sampling import Blocks
from batchwell_service.data.storage.ahead import Wish
from batchwell_service.data.storage.locations import Location
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.files import FileTable, Span
from batchwell_service.sources.heads import refuse_other_head
from batchwell_service.sources.table.options import TableOptions
from batchwell_service.sources.table.unpacking import WINDOWS_ON_DISK, Unpacked


class Pictures:
    def __init__(
        self, index: Index | Scan, root: Location, options: TableOptions, is_patient: bool = False
    ) -> None:
        self._index, holder = index, index.facts["holder"]
        self.file_of = index.arrays.get("file_of")  # -1 for a picture inside the table
        self._tables = FileTable(index, "tables", root, is_patient) if holder else None
        self._unpacked = Unpacked(index, root, options.max_disk) if holder == "Parquet" else None
        self.files = None
        if self.file_of is not None:
            self.files = FileTable(index, "pictures", options.images or root, is_patient)

    def _locate(self, item: int) -> tuple[FileTable, int, Span | None] | None:
        """None for a picture that is unpacked."""
        if self.files and self.file_of is not None and (number := int(self.file_of[item])) >= 0:
            return self.files, number, None
        if self._unpacked or not self._tables:
            return None
        start, length = self._index["spans"][item].tolist()
        return (
            self._tables,
            int(self._index["starts"].searchsorted(item, "right")) - 1,
            (start, length),
        )

    def read(self, reader: Reader, item: int) -> bytes:
        if not (place := self._locate(item)):
            assert self._unpacked
            return self._unpacked.read(reader, int(item))
        files, number, span = place
        if not span:
            head = self._index["heads"][number]
            return refuse_other_head(files.read(reader, number), head, lambda: files.where(number))
        return reader.logged(
            "spans", int(item), functools.partial(files.read_unlogged, reader, number, span)
        )

    def version(self, reader: Reader, item: int, is_cached: bool) -> bytes:
        """An unpacked picture is a copy, which never changes."""
        place = self._locate(item)
        return place[0].version(reader, place[1], is_cached, place[2]) if place else b""

    def wish(self, item: int, is_cached: bool) -> Wish | None:
        place = self._locate(item)
        return place[0].wish(place[1], is_cached, place[2]) if place else None

    def refuse_if_changed(self) -> None:
        for files in filter(None, (self._tables, self.files)):
            files.refuse_if_changed()

    def prepare(self) -> None:
        if self._unpacked:
            self._unpacked.prepare()

    def blocks(self) -> Blocks | None:
        if not (unpacked := self._unpacked) or not unpacked.max_disk:
            return None
        return Blocks(unpacked.firsts[:-1], unpacked.sizes, unpacked.max_disk // WINDOWS_ON_DISK)

    def parts(self) -> Parts:
        each = [self.files.parts()] if self.files else []
        if self._tables and self._unpacked:
            sizes = self._tables.sizes  # as spans, which are read by range on a web server too
            whole = np.stack([np.zeros_like(sizes), sizes], axis=1)
            each.append(self._tables.parts_within(np.arange(len(sizes)), whole))
        elif self._tables:
            numbers = np.repeat(np.arange(len(self._tables.sizes)), np.diff(self._index["starts"]))
            each.append(self._tables.parts_within(numbers, self._index["spans"]))
        return Parts.joined(each)
