"""The `folder` source."""

import bisect
import functools
import itertools
import os
from typing import Any

import numpy as np

from batchwell_service.data.index import Index, Scan, Texts
from batchwell_service.data.items import Captions, NoLabel
from batchwell_service.data.storage import Location
from batchwell_service.sources.annotations import Annotations
from batchwell_service.sources.files import Place
from batchwell_service.sources.folder.classes import kohya_parts
from batchwell_service.sources.folder.grounds import grounds_of
from batchwell_service.sources.folder.options import FolderOptions
from batchwell_service.sources.folder.scan import LOOKALIKES, scan_folders
from batchwell_service.sources.heads import refuse_other_head
from batchwell_service.sources.image_set import ImageSet
from batchwell_service.sources.lookalikes import lookalikes_near
from batchwell_service.sources.survey import Ground


class FolderSource(ImageSet):
    options_type = FolderOptions
    index_version = 6
    scan = staticmethod(scan_folders)

    @classmethod
    def file_roots(cls, options: FolderOptions, found: Scan) -> dict[str, Location]:
        return {f"folder{number}": root for number, root in enumerate(options.roots)}

    @classmethod
    def survey_grounds(cls, options: FolderOptions) -> list[Ground]:
        return [ground for root in options.roots for ground in grounds_of(root, options)]

    def __init__(self, options: FolderOptions, index: Index) -> None:
        super().__init__(options, index)
        self._roots, self._tables = options.roots, list(self.file_tables(options, index).values())
        self._starts = [0, *itertools.accumulate(len(table.sizes) for table in self._tables)]
        self._annotations = Annotations(index, options)

    def _locate(self, item: int) -> tuple[int, int]:
        folder = bisect.bisect_right(self._starts, item) - 1
        return folder, int(item) - self._starts[folder]

    def name(self, item: int) -> str:
        folder, number = self._locate(item)
        name = self._tables[folder].names[number]
        is_one = len(self._tables) == 1
        return name if is_one else os.path.join(str(self._roots[folder]), name)

    def read(self, item: int) -> bytes:
        table, number, _ = self._place(item)
        picture = table.read(self.item_reader, number)
        return refuse_other_head(picture, self.index["heads"][item], lambda: table.where(number))

    def _place(self, item: int) -> Place:
        folder, number = self._locate(item)
        return self._tables[folder], number, None

    def fields(self, item: int) -> dict[str, Any]:
        folder, number = self._locate(item)
        path = self._tables[folder].names[number]
        fields = {
            "path": path,
            "label": NoLabel(),
            **({"folder": folder} if len(self._tables) > 1 else {}),
            **self._annotations[item],
            **self._label(item),
        }
        if self.options.layout == "kohya":
            top, slash, _ = path.partition("/")
            concept = kohya_parts(top)[1] if slash else self.index.facts["concepts"][folder]
            fields["caption"] = Captions.of(fields.get("caption", "").split("\n")) or concept
        return fields

    def picture_names(self) -> tuple[Texts, ...]:
        return tuple(table.names for table in self._tables)

    @functools.cached_property
    def index_columns(self) -> dict[str, Any]:
        repeats = self.index.arrays.get("repeats")
        if max(each := [folder.repeats * self.options.repeats for folder in self.options.path]) > 1:
            repeats = np.repeat(each, np.diff(self._starts)) * (1 if repeats is None else repeats)
        return {"size": self.index["sizes"], "repeats": repeats}

    def set_facts(self) -> dict[str, Any]:
        if not (folder := self.index.facts.get("likely_kohya")):
            return super().set_facts()
        doubt = (
            f"the folder {folder!r} is named as kohya's scripts name repeats and captions; give "
            "the source 'layout: kohya' to read it so, or 'layout: classes' if it is just a name"
        )
        return super().set_facts() | {"caption_doubt": doubt}

    def caption_lookalikes(self) -> list[str]:
        return [*lookalikes_near(self._roots), *Texts(self.index.arrays, LOOKALIKES)]
