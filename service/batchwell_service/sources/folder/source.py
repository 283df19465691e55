"""The `folder` source."""

import bisect
import itertools
import os
from typing import Any

import numpy as np

from batchwell._wire.batch import Array
from batchwell_service.index import Index, Scan
from batchwell_service.sources.annotations import Annotations
from batchwell_service.sources.files import FileTable
from batchwell_service.sources.folder.options import FolderOptions
from batchwell_service.sources.folder.scan import scan_folders
from batchwell_service.sources.image_set import ImageSet
from batchwell_service.sources.storage.ahead import READ_AHEAD


class FolderSource(ImageSet):
    options_type = FolderOptions
    index_version = 4

    @classmethod
    def scan(cls, options: FolderOptions, previous: Index | None) -> Scan | Index:
        return scan_folders(options, previous)

    def __init__(self, options: FolderOptions, index: Index) -> None:
        super().__init__(options, index)
        self._tables = [
            FileTable(index, f"folder{number}", folder.path)
            for number, folder in enumerate(options.path)
        ]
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
        return self._tables[folder].read(number)

    def prefetch(self, items: list[int]) -> None:
        places = map(self._locate, items)
        READ_AHEAD.expect(self._tables[folder].wish(number) for folder, number in places)

    def fields(self, item: int) -> dict[str, Any]:
        folder, number = self._locate(item)
        return {
            "path": self._tables[folder].names[number],
            "label": int(self.index["labels"][item]),
            **({"folder": folder} if len(self._tables) > 1 else {}),
            **self._annotations[item],
        }

    def repeats(self) -> Array | None:
        each = [folder.repeats * self.options.repeats for folder in self.options.path]
        return np.repeat(each, np.diff(self._starts)) if max(each) > 1 else None

    def classes(self) -> list[str]:
        facts = self.index.facts
        return [] if "label" in facts["fields"] else list(facts["classes"])
