"""The `table` source."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from batchwell.wire.batch import Array
from batchwell_service.data.columns import TEXT, as_column
from batchwell_service.data.index import Index, Scan
from batchwell_service.data.items import Captions, Item, NoLabel, apart_from
from batchwell_service.data.sampling import Share
from batchwell_service.data.storage.ahead import Wish
from batchwell_service.data.storage.base import MISSING
from batchwell_service.data.storage.locations import Location
from batchwell_service.sources.annotations import free_name, tidy
from batchwell_service.sources.base import Source
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.image_set import ImageSet
from batchwell_service.sources.labels import label_facts
from batchwell_service.sources.lookalikes import lookalikes_near
from batchwell_service.sources.survey import Ground
from batchwell_service.sources.table.options import TableOptions
from batchwell_service.sources.table.pictures import Pictures
from batchwell_service.sources.table.rows import Rows
from batchwell_service.sources.table.scan import (
    Need,
    grounds_of,
    root_of,
    scan_table,
    size_in,
    unpacking_folder,
)


def _own_columns(rows: Rows) -> dict[str, Callable[[], Any]]:
    return {name: functools.partial(rows.table.column, name) for name in rows.table.column_names}


class TableSource(ImageSet):
    options_type = TableOptions
    need: ClassVar[Need] = "pictures"

    @classmethod
    def scan(cls, options: TableOptions, previous: Index | None) -> Scan | Index:
        return scan_table(options, previous, cls.need)

    @classmethod
    def parts(cls, options: TableOptions, found: Scan | Index) -> Parts:
        return Pictures(found, root_of(options), options, is_patient=True).parts()

    @classmethod
    def settle(cls, options: TableOptions, stored: Scan, cache_dir: Path) -> dict[str, Location]:
        holder, roots = stored.facts["holder"], {}
        if holder:
            roots["tables"] = root_of(options)
        if holder == "Parquet":
            stored.arrays |= unpacking_folder(options, stored.facts["leaf"], cache_dir)
        if "file_of" in stored.arrays:
            roots["pictures"] = options.images or root_of(options)
        return roots

    @classmethod
    def grounds(cls, options: TableOptions) -> list[Ground]:
        return grounds_of(options)

    @classmethod
    def with_image_sizes(cls) -> type[Source]:
        return MeasuredTableSource

    @classmethod
    def for_samples(cls) -> type[Source]:
        return RowsSource

    def __init__(self, options: TableOptions, index: Index) -> None:
        super().__init__(options, index)
        self._rows, self._pictures = Rows(index), Pictures(index, root_of(options), options)
        self._roles, names = index.facts["roles"], self._rows.table.column_names
        self._cells = {
            name: self._rows.value(name) for name in names if name != self._roles["label"]
        }
        self._keys = {n: free_name(n, names) for n in names if n not in self._roles.values()}

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, item: int) -> str:
        return self._file_name(item) or self._rows.place(item)

    def refuse_if_changed(self) -> None:
        self._pictures.refuse_if_changed()

    def _file_name(self, item: int) -> str | None:
        files, file_of = self._pictures.files, self._pictures.file_of
        has_file = files and file_of is not None and file_of[item] >= 0
        return (
            files.names[int(file_of[item])] if files and file_of is not None and has_file else None
        )

    def fields(self, item: int) -> Item:
        row, roles = self._rows.read(item, self._cells), self._roles
        path = self._file_name(item) or row[roles["picture"]] or self._rows.place(item)
        fields = {"path": path, "label": NoLabel(), **self._label(item)}
        if roles["caption"]:
            text = row[roles["caption"]]
            is_list = isinstance(text, list)
            fields["caption"] = (
                Captions.of(text) if is_list else tidy("" if text is None else str(text))
            )
        fields |= {key: row[name] for name, key in self._keys.items()}
        if "image_id" in fields:  # of one type in every batch
            is_whole = pa.types.is_integer(self._rows.table.schema.field("image_id").type)
            value = fields["image_id"]
            fields["image_id"] = (
                (-1 if is_whole else None) if value is None else value if is_whole else str(value)
            )
        return fields

    def lacks_picture(self) -> Array:
        """For each item, whether the file that it names is missing."""
        files, file_of = self._pictures.files, self._pictures.file_of
        if not files or file_of is None:
            return np.zeros(len(self), bool)
        return np.asarray((file_of >= 0) & (files.sizes[file_of] == MISSING))

    def read(self, item: int) -> bytes:
        return self._pictures.read(self.item_reader, item)

    def read_item(self, item: int) -> Item:
        if self.index_columns["size"] is not None:
            return super().read_item(item)
        data = self.read(item)
        return self._item(item, size_in(data), lambda _: data)

    def item_version(self, item: int, is_cached: bool) -> bytes:
        return self._pictures.version(self.item_reader, item, is_cached)

    def wish(self, item: int, is_cached: bool) -> Wish | None:
        return self._pictures.wish(item, is_cached and self.index_columns["size"] is not None)

    @functools.cached_property
    def index_columns(self) -> dict[str, Any]:
        index = self.index
        sizes = (
            index.arrays.get("item_sizes")
            if index.facts["holder"]
            else index["sizes"][index["file_of"]]
        )
        is_kept = (~self.lacks_picture()).view(np.uint8) if self.options.skip_missing else None
        return {"size": sizes, "repeats": is_kept}

    def lazy_columns(self) -> dict[str, Callable[[], Any]]:
        """The table's own win, but for the label, which is the batch's."""
        columns, own = super().lazy_columns(), _own_columns(self._rows)
        columns |= {key: own[name] for name, key in self._keys.items()}
        if (caption := self._roles["caption"]) and self._rows.table[caption].type == TEXT:
            columns["caption"] = lambda: self._rows.table[caption].fill_null("")
        if self.index.facts["holder"]:
            own[self._roles["picture"]] = self.picture_names
        taken = {name.lower() for name in own} - {"label"}
        columns = {
            name: make for name, make in columns.items() if name not in taken or name == "caption"
        }
        return columns | {name: make for name, make in own.items() if name.lower() not in columns}

    def picture_names(self) -> Any:
        names = self._rows.table[self._roles["picture"]]
        if (files := self._pictures.files) and (file_of := self._pictures.file_of) is not None:
            found = as_column(files.names).take(pa.array(file_of, mask=file_of < 0))
            names = found.fill_null(names) if found.null_count else found
        return names.fill_null(self._rows.places()) if names.null_count else names

    def epoch_shares(self) -> list[Share]:
        return [Share(blocks=self._pictures.blocks())]

    def prepare_reading(self) -> None:
        self._pictures.prepare()

    def caption_lookalikes(self) -> list[str]:
        own = {self._rows.place(0).rpartition(",")[0].rpartition("/")[2]}
        near = lookalikes_near([self.options.images or root_of(self.options)])
        return [
            n
            for n in near
            if n.rpartition("/")[2] not in own
            and not n.endswith((".parquet", "state.json", "info.json"))
        ]


class MeasuredTableSource(TableSource):
    """Its index also holds the sizes of the pictures inside its files."""

    need = "sizes"


class RowsSource(Source):
    """A sample is a row."""

    options_type = TableOptions

    @classmethod
    def scan(cls, options: TableOptions, previous: Index | None) -> Scan | Index:
        return scan_table(options, previous, "rows")

    def __init__(self, options: TableOptions, index: Index) -> None:
        super().__init__(options, index)
        self._rows, self._label = Rows(index), index.facts["roles"]["label"]
        self._forms = {
            n: form for n, form in index.facts["forms"].items() if n != "label" or n != self._label
        }
        self._cells = {
            name: self._rows.value(name) if form == "list" else self._rows.array(name)
            for name, form in self._forms.items()
        }

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, item: int) -> str:
        return self._rows.place(item)

    def refuse_if_changed(self) -> None:
        """The index holds all its rows."""

    def __getitem__(self, item: int) -> dict[str, Any]:
        row = self._rows.read(item, self._cells)
        if not self._label:
            return row
        return apart_from(row, ["label"]) | {"label": np.int64(self.index["labels"][item])}

    def set_facts(self) -> dict[str, Any]:
        lists = {name: True for name, form in self._forms.items() if form != "stacked"}
        return label_facts(self.index) | {
            "list_fields": list(apart_from(lists, ["label"] if self._label else []))
        }

    def lazy_columns(self) -> dict[str, Callable[[], Any]]:
        own = _own_columns(self._rows)
        if not self._label:
            return own
        own = {name: make for name, make in own.items() if name.lower() != "label"}
        return own | {"label": lambda: self.index["labels"]}

    def picture_names(self) -> Any:
        return self._rows.hashed_places()

    def notices(self) -> list[str]:
        return list(self.index.facts["notices"])
