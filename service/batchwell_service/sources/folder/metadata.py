"""Reads metadata files: tables in which each row names an image."""

import contextlib
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.spelling import composed
from batchwell_service.data.index import TextPacker
from batchwell_service.data.storage import Entry, Store
from batchwell_service.data.storage.base import MAX_FILE_BYTES
from batchwell_service.sources.annotations import METADATA, CaptionOptions, RecordPacker
from batchwell_service.sources.folder.name_table import NameTable
from batchwell_service.sources.formats import has_image_suffix
from batchwell_service.sources.labels import class_name
from batchwell_service.sources.tabular.file import TableFile
from batchwell_service.sources.tabular.records import FILE_NAMES, columns_in, records_of

_FILE_NAME, _HEADER_BYTES = re.compile(rb"file[ _-]?name", re.IGNORECASE), 1 << 16


class MetadataFile(NamedTuple):
    table: TableFile
    prefix: str = ""  # for a file above the source's folder, that folder's name and a slash

    def rows(self, options: CaptionOptions) -> Iterator[tuple[str, dict[str, Any], str]]:
        """For each: the image's name below the store's root, the other fields, and its place."""
        if self.table.entry.size > MAX_FILE_BYTES:
            raise InvalidInput(
                f"{self.table.where} is over the limit of 1 GiB; give each subfolder its own"
            )
        for record, where in records_of(self.table, options):
            key = _name_key(record)
            if not isinstance(name := record.pop(key or "", None), str):
                raise InvalidInput(f"{where} has no 'file_name'; give it the image's relative path")
            yield self.resolved(name), record, where

    def names_images(self) -> bool:
        """Many a metadata.csv is about something else, and need not even be readable."""
        table = self.table
        if table.format == "CSV":
            header = table.store.read(table.name, 0, _HEADER_BYTES)[0].replace(b"\0", b"")
        elif table.format == "Parquet":
            header = " ".join(columns_in(table)).encode()
        else:
            return True
        return bool(_FILE_NAME.search(header))

    def resolved(self, name: str) -> str:
        folder = posixpath.dirname(self.table.name)
        return posixpath.normpath(posixpath.join(folder, name.replace("\\", "/")))

    def class_names(self, options: CaptionOptions) -> set[str]:
        """Of all its rows, if it can be read."""
        key = options.label_field or "label"
        with contextlib.suppress(InvalidInput):
            return {n for _, row, _ in self.rows(options) if (n := class_name(row.get(key)))}
        return set()


def _name_key(record: dict[str, Any]) -> str | None:
    """Hugging Face calls the column for `photo` `photo_file_name`."""
    for key in FILE_NAMES:
        if key in record:
            return key
    keys = [key for key in record if key.endswith("_file_name")]
    return keys[0] if len(keys) == 1 else None


def find_metadata(store: Store, folder: str = "") -> TableFile | None:
    entries: Iterator[tuple[str, Entry | None]] = ((n, store.stat(folder + n)) for n in METADATA)
    return next((TableFile(store, folder + name, entry) for name, entry in entries if entry), None)


class Metadata:
    """The records of one folder, by image."""

    def __init__(
        self, files: list[MetadataFile], options: CaptionOptions, packer: RecordPacker
    ) -> None:
        self._names, self._mentioned = NameTable(), NameTable()
        self.files: list[MetadataFile] = []  # those that were read
        self.notices: list[str] = []
        records = TextPacker()
        for file in files:
            before = len(self._names)
            try:
                if file.names_images():
                    self._read(file, options, packer, records)
                    self.files += [file] if len(self._names) > before or not file.prefix else []
                elif not file.prefix:
                    self.notices.append(
                        f"{file.table.name!r} is not read, since it has no column 'file_name'; add "
                        "one, or use a source of type table"
                    )
            except InvalidInput:
                if len(self._names) > before or not file.prefix:  # one above may be of other data
                    raise
        if self.files and not len(self._names):
            raise InvalidInput(f"{self.files[0].table.where} is empty; fill it or remove it")
        self._records = records.texts()

    def _read(
        self, file: MetadataFile, options: CaptionOptions, packer: RecordPacker, into: TextPacker
    ) -> None:
        prefix = composed(file.prefix)
        for name, record, where in file.rows(options):
            if not (name := composed(name)).startswith(prefix):
                continue
            if len(self._names) != self._names.add(name := name[len(prefix) :]):
                raise InvalidInput(f"{where} names {name!r} a second time; keep one line")
            into.add(packer.pack(record, where))
            for value in record.values():
                for text in value if isinstance(value, list) else (value,):
                    if isinstance(text, str) and has_image_suffix(text[-6:]):
                        self._mentioned.add(composed(file.resolved(text)).removeprefix(prefix))

    @property
    def mentions_images(self) -> bool:
        return bool(len(self._mentioned))

    def is_companion(self, name: str) -> bool:
        """Whether some field names this image, which has no row of its own."""
        name = composed(name)
        return self._mentioned.find(name) is not None and self._names.find(name) is None

    def assign(self, names: Iterable[str], records: TextPacker) -> list[str]:
        """Adds each image's record to `records`, and returns notices."""
        lines, unlisted, example = len(self._names), 0, ""
        is_used = bytearray(lines)
        if not lines:
            records.add_empty(sum(1 for _ in names))
            return list(self.notices)
        for name in names:
            if (number := self._names.find(composed(name))) is None:
                stem = composed(name).rpartition(".")[0]
                if (number := self._names.find(stem)) is not None and is_used[number]:
                    raise InvalidInput(
                        f"{self.files[0].table.where} names {stem!r}, which fits {name!r} and "
                        "another image; write the whole name"
                    )
            if number is None or is_used[number]:
                records.add("")
                unlisted, example = unlisted + 1, example or name
            else:
                records.add(self._records[number])
                is_used[number] = True
        notices = list(self.notices)
        if unused := is_used.count(False):
            absent = self._names[is_used.index(False)]
            if unused == lines:
                raise InvalidInput(
                    f"{self.files[0].table.where} names none of the images: it has "
                    f"{absent!r}, the folder {example!r}; make each 'file_name' relative to it, "
                    "or use a source of type table"
                )
            notices.append(
                f"{self.title} names {unused} images that are not there, such as {absent!r}"
            )
        if unlisted:
            notices.append(f"{unlisted} images, such as {example!r}, are not in {self.title}")
        return notices

    @property
    def title(self) -> str:
        return posixpath.basename(self.files[0].table.name) if self.files else ""
