"""The `tar` source."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from batchwell_service.data.index import Index, Scan, Texts
from batchwell_service.data.storage.ahead import Wish
from batchwell_service.data.storage.locations import Location
from batchwell_service.sources.annotations import Annotations
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.files import FileTable, Span
from batchwell_service.sources.heads import refuse_other_head
from batchwell_service.sources.image_set import ImageSet
from batchwell_service.sources.lookalikes import lookalikes_near
from batchwell_service.sources.patterns import matching_names, split_pattern
from batchwell_service.sources.survey import Ground, by_folder
from batchwell_service.sources.tar.scan import refuse_other_texts, scan_shards
from batchwell_service.sources.tar.shard import SUFFIXES, TarOptions


class TarSource(ImageSet):
    options_type = TarOptions
    index_version = 8

    @classmethod
    def scan(cls, options: TarOptions, previous: Index | None) -> Scan | Index:
        return scan_shards(options, previous)

    @classmethod
    def parts(cls, options: TarOptions, found: Scan | Index) -> Parts:
        """The members, since packing them again gives the shards other bytes."""
        shards = FileTable(
            found, "shards", split_pattern(options.path, SUFFIXES)[0], is_patient=True
        )
        numbers = np.repeat(np.arange(len(shards.sizes), dtype=np.int32), np.diff(found["starts"]))
        return shards.parts_within(numbers, found["spans"])

    @classmethod
    def settle(cls, options: TarOptions, stored: Scan, cache_dir: Path) -> dict[str, Location]:
        return {"shards": split_pattern(options.path, SUFFIXES)[0]}

    @classmethod
    def grounds(cls, options: TarOptions) -> list[Ground]:
        root, pattern = split_pattern(options.path, SUFFIXES)
        return [
            Ground(root, lambda it: by_folder(matching_names(it, pattern, "tar")), lambda _: ())
        ]

    @classmethod
    def refuse_other_contents(cls, options: TarOptions, stored: Scan) -> None:
        refuse_other_texts(options, stored)

    def __init__(self, options: TarOptions, index: Index) -> None:
        super().__init__(options, index)
        self._shards = FileTable(index, "shards", split_pattern(options.path, SUFFIXES)[0])
        self._members = Texts(index.arrays, "members")
        self._annotations = Annotations(index, options)

    def refuse_if_changed(self) -> None:
        self._shards.refuse_if_changed()

    def _locate(self, item: int) -> tuple[int, Span]:
        start, length = self.index["spans"][item].tolist()
        return int(np.searchsorted(self.index["starts"], item, "right")) - 1, (start, length)

    def name(self, item: int) -> str:
        return f"{self._shards.names[self._locate(item)[0]]}/{self._members[item]}"

    def read(self, item: int) -> bytes:
        reader, place = self.item_reader, self._locate(item)
        read = functools.partial(self._shards.read_unlogged, reader, *place)
        picture = reader.logged("members", int(item), read)
        return refuse_other_head(picture, self.index["heads"][item], lambda: self.name(item))

    def item_version(self, item: int, is_cached: bool) -> bytes:
        shard, span = self._locate(item)
        return self._shards.version(self.item_reader, shard, is_cached, span)

    def wish(self, item: int, is_cached: bool) -> Wish | None:
        shard, span = self._locate(item)
        return self._shards.wish(shard, is_cached, span)

    def fields(self, item: int) -> dict[str, Any]:
        shard = self._shards.names[self._locate(item)[0]]
        return {
            "path": self._members[item],
            "shard": shard,
            **self._annotations[item],
            **self._label(item),
        }

    def picture_names(self) -> Texts:
        return self._members

    @functools.cached_property
    def index_columns(self) -> dict[str, Any]:
        return {"size": self.index["sizes"], "repeats": self.index.arrays.get("repeats")}

    def caption_lookalikes(self) -> list[str]:
        return lookalikes_near([split_pattern(self.options.path, SUFFIXES)[0]])
