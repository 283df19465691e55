"""The `tar` source."""

from typing import Any

from batchwell_service.data.index import Index, Scan, Texts
from batchwell_service.data.storage import Location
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
    scan = staticmethod(scan_shards)
    refuse_other_contents = staticmethod(refuse_other_texts)

    @classmethod
    def checksum_parts(cls, options: TarOptions, found: Scan) -> Parts:
        """The members, since packing them again gives the shards other bytes."""
        shards = cls.file_tables(options, found, is_patient=True)["shards"]
        return shards.parts_within(found["starts"], found["spans"])

    @classmethod
    def file_roots(cls, options: TarOptions, found: Scan) -> dict[str, Location]:
        return {"shards": split_pattern(options.path, SUFFIXES)[0]}

    @classmethod
    def survey_grounds(cls, options: TarOptions) -> list[Ground]:
        root, pattern = split_pattern(options.path, SUFFIXES)
        return [
            Ground(root, lambda it: by_folder(matching_names(it, pattern, "tar")), lambda _: ())
        ]

    def __init__(self, options: TarOptions, index: Index) -> None:
        super().__init__(options, index)
        self._shards = self.file_tables(options, index)["shards"]
        self._members = Texts(index.arrays, "members")
        self._annotations = Annotations(index, options)

    def _place(self, item: int) -> tuple[FileTable, int, Span]:
        shard = int(self.index["starts"].searchsorted(item, "right")) - 1
        return self._shards, shard, tuple(self.index["spans"][item].tolist())

    def name(self, item: int) -> str:
        return f"{self._shards.names[self._place(item)[1]]}/{self._members[item]}"

    def read(self, item: int) -> bytes:
        shards, shard, span = self._place(item)
        picture = shards.read_span(self.item_reader, shard, span, item)
        return refuse_other_head(picture, self.index["heads"][item], lambda: self.name(item))

    def fields(self, item: int) -> dict[str, Any]:
        shard = self._shards.names[self._place(item)[1]]
        return {
            "path": self._members[item],
            "shard": shard,
            **self._annotations[item],
            **self._label(item),
        }

    def picture_names(self) -> Texts:
        return self._members

    def caption_lookalikes(self) -> list[str]:
        return lookalikes_near([self._shards.root])
