"""Reads metadata.jsonl files: a JSON object a line, whose `file_name` names an image."""

import io
import posixpath
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.text import read_lines
from batchwell_service.data.index import TextPacker, Texts
from batchwell_service.data.storage import Entry, Store
from batchwell_service.sources.annotations import RecordPacker, parse_record
from batchwell_service.sources.files import MAX_FILE_BYTES
from batchwell_service.sources.folder.name_table import NameTable


def records_in(
    content: BinaryIO, store: Store, file: str, encoding: str
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """For each line: the image's name below the root, the other fields, and the line's place."""
    for number, line in enumerate(read_lines(content, store.where(file), encoding), 1):
        if not (line := line.strip().removeprefix("\ufeff")):
            continue
        where = f"{store.where(file)}, line {number}"
        if line.startswith("[") or line == "{":
            raise InvalidInput(
                f"{where} is not a JSON object on a line of its own; write one {{...}} a line, "
                "with no list around them"
            )
        record = parse_record(line, where)
        name = record.pop("file_name", None)
        if not isinstance(name, str):
            raise InvalidInput(f"{where} has no 'file_name'; give it the image's relative path")
        name = posixpath.join(posixpath.dirname(file), name.replace("\\", "/"))
        yield posixpath.normpath(name), record, where


class Metadata:
    """The records of one folder, by image."""

    def __init__(
        self, store: Store, files: dict[str, Entry], encoding: str, packer: RecordPacker
    ) -> None:
        self._names = NameTable()
        self._store, self._files = store, list(files)
        records = TextPacker()
        for file, entry in files.items():
            if entry.size > MAX_FILE_BYTES:
                raise InvalidInput(
                    f"{store.where(file)} is over the limit of 1 GiB; give each subfolder its own"
                )
            # In one request, since a web server need not serve ranges.
            content = io.BytesIO(store.read(file)[0]) if store.is_remote else store.open(file, 0)
            for name, record, where in records_in(content, store, file, encoding):
                name = unicodedata.normalize("NFC", name)
                if len(self._names) != self._names.add(name):
                    raise InvalidInput(f"{where} names {name!r} a second time; keep one line")
                records.add(packer.pack(record, where))
        if files and not len(self._names):
            raise InvalidInput(f"{store.where(self._files[0])} is empty; fill it or remove it")
        self._records = Texts(records.arrays(""), "")

    def assign(self, names: Iterable[str], records: TextPacker) -> list[str]:
        """Adds each image's record to `records`, and returns notices."""
        lines, unlisted, example = len(self._names), 0, ""
        is_used = bytearray(lines)
        for name in names:
            number = self._names.find(unicodedata.normalize("NFC", name))
            if number is None or is_used[number]:
                records.add("")
                unlisted, example = unlisted + 1, example or name
            else:
                records.add(self._records[number])
                is_used[number] = True
        notices = []
        if unused := is_used.count(False):
            absent = self._names[is_used.index(False)]
            if unused == lines:
                raise InvalidInput(
                    f"{self._store.where(self._files[0])} names none of the images: it has "
                    f"{absent!r}, the folder {example!r}; make each 'file_name' relative to it"
                )
            notices.append(
                f"metadata.jsonl names {unused} images that are not there, such as {absent!r}"
            )
        if lines and unlisted:
            notices.append(f"{unlisted} images, such as {example!r}, are not in metadata.jsonl")
        return notices
