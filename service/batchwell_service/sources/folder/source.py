"""The `folder` source."""

import bisect
import functools
import itertools
import os
from typing import Any

import numpy as np

from batchwell_service.data.index import Index, Scan
from batchwell_service.data.storage.ahead import Wish
from batchwell_service.sources.annotations import Annotations
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.files import FileTable
from batchwell_service.sources.folder.options import FolderOptions
from batchwell_service.sources.folder.scan import scan_folders
from batchwell_service.sources.image_set import ImageSet


class FolderSource(ImageSet):
    options_type = FolderOptions
    index_version = 5

    @classmethod
    def scan(cls, options: FolderOptions, previous: Index | None) -> Scan | Index:
        return scan_folders(options, previous)

    @classmethod
    def parts(cls, options: FolderOptions, found: Scan | Index) -> Parts:
        return Parts.joined([table.parts() for table in _tables(options, found, is_patient=True)])

    def __init__(self, options: FolderOptions, index: Index) -> None:
        super().__init__(options, index)
        self._tables = _tables(options, index)
        self._starts = [0, *itertools.accumulate(len(table.sizes) for table in self._tables)]
        self._annotations = Annotations(index, options)

    def _locate(self, item: int) -> tuple[int, int]:
        folder = bisect.bisect_right(self._starts, item) - 1
        return folder, int(item) - self._starts[folder]

    def name(self, item: int) -> str:
        folder, number = self._locate(item)
        name = self._tables[folder].names[number]
        is_one = len(self._tables) == 1
        return name if is_one else os.path.join(str(self.options.path[folder].path), name)

    def read(self, item: int) -> bytes:
        folder, number = self._locate(item)
        return self._tables[folder].read(self.item_reader, number)

    def item_version(self, item: int, is_cached: bool) -> bytes:
        folder, number = self._locate(item)
        return self._tables[folder].version(self.item_reader, number, is_cached)

    def wish(self, item: int, is_cached: bool) -> Wish | None:
        folder, number = self._locate(item)
        return self._tables[folder].wish(number, is_cached)

    def fields(self, item: int) -> dict[str, Any]:
        folder, number = self._locate(item)
        return {
            "path": self._tables[folder].names[number],
            "label": int(self.index["labels"][item]),
            **({"folder": folder} if len(self._tables) > 1 else {}),
            **self._annotations[item],
        }

    @functools.cached_property
    def index_columns(self) -> dict[str, Any]:
        each = [folder.repeats * self.options.repeats for folder in self.options.path]
        repeats = np.repeat(each, np.diff(self._starts)) if max(each) > 1 else None
        return {"size": self.index["sizes"], "repeats": repeats}

    def set_facts(self) -> dict[str, Any]:
        facts = self.index.facts
        return {"classes": [] if "label" in facts["fields"] else facts["classes"]}


def _tables(
    options: FolderOptions, index: Scan | Index, is_patient: bool = False
) -> list[FileTable]:
    return [
        FileTable(index, f"folder{number}", folder.path, is_patient)
        for number, folder in enumerate(options.path)
    ]
