"""The `table` source."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from batchwell.wire.batch import Array
from batchwell_service.data.columns import TEXT, as_column
from batchwell_service.data.imaging.header import upright_size
from batchwell_service.data.index import Index, Scan
from batchwell_service.data.items import Captions, Item, NoLabel, apart_from
from batchwell_service.data.sampling import Share
from batchwell_service.data.scanning import with_progress
from batchwell_service.data.storage import MISSING, Location, Wish
from batchwell_service.sources.annotations import free_name, tidy
from batchwell_service.sources.base import Need, Source
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.files import Place
from batchwell_service.sources.heads import refuse_other_head
from batchwell_service.sources.image_set import ImageSet
from batchwell_service.sources.labels import label_facts
from batchwell_service.sources.lookalikes import lookalikes_near
from batchwell_service.sources.table.options import TableOptions
from batchwell_service.sources.table.rows import Rows
from batchwell_service.sources.table.scan import grounds_of, root_of, scan_table, unpacking_folder
from batchwell_service.sources.table.unpacking import Unpacked


def _own_columns(rows: Rows) -> dict[str, Callable[[], Any]]:
    return {name: functools.partial(rows.table.column, name) for name in rows.table.column_names}


def _size_in(picture: bytes) -> tuple[int, int]:
    return upright_size(lambda length: picture[:length], len(picture))


class TableSource(ImageSet):
    """A picture is read from its own file, by its offset in Arrow, or unpacked from Parquet."""

    options_type = TableOptions
    survey_grounds = staticmethod(grounds_of)

    @classmethod
    def scan(cls, options: TableOptions, previous: Index | None) -> Scan:
        return scan_table(options, previous, wants_pictures=True)

    @classmethod
    def file_roots(cls, options: TableOptions, found: Scan) -> dict[str, Location]:
        roots = {"tables": root_of(options)} if found.facts["holder"] else {}
        if "file_of" in found.arrays:
            roots["pictures"] = options.images or root_of(options)
        return roots

    @classmethod
    def checksum_parts(cls, options: TableOptions, found: Scan) -> Parts:
        files = cls.file_tables(options, found, is_patient=True)
        each = [files["pictures"].parts()] if "pictures" in files else []
        if found.facts["holder"] == "Parquet":
            sizes = files["tables"].sizes  # as spans, which are read by range on a web server too
            whole = np.stack([np.zeros_like(sizes), sizes], axis=1)
            each.append(files["tables"].parts_within(np.arange(len(sizes) + 1), whole))
        elif found.facts["holder"]:
            each.append(files["tables"].parts_within(found["starts"], found["spans"]))
        return Parts.joined(each)

    @classmethod
    def settle_index(cls, options: TableOptions, stored: Scan, cache_dir: Path) -> None:
        if stored.facts["holder"] == "Parquet":
            stored.arrays |= unpacking_folder(options, stored.facts["leaf"], cache_dir)

    @classmethod
    def classes_by_need(cls) -> dict[Need, type[Source]]:
        return {"sizes": MeasuredTableSource, "samples": RowsSource}

    def __init__(self, options: TableOptions, index: Index, is_patient: bool = False) -> None:
        super().__init__(options, index)
        self._rows, self._files = Rows(index), self.file_tables(options, index, is_patient)
        # For each item, its number among the pictures' files, or -1 if it is inside the table.
        self._file_of = index.arrays.get("file_of", np.broadcast_to(-1, len(self)))
        self._unpacked = None
        if index.facts["holder"] == "Parquet":
            self._unpacked = Unpacked(index, self._files["tables"], options.max_disk)
        self._roles, names = index.facts["roles"], self._rows.table.column_names
        self._cells = {
            name: self._rows.value(name) for name in names if name != self._roles["label"]
        }
        self._keys = {n: free_name(n, names) for n in names if n not in self._roles.values()}

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, item: int) -> str:
        return self._file_name(item) or self._rows.place(item)

    def _file_name(self, item: int) -> str | None:
        number = self._file_of.item(item)
        return self._files["pictures"].names[number] if number >= 0 else None

    def _place(self, item: int) -> Place | None:
        """None for a picture that is unpacked. That is a copy, which never changes."""
        if (number := self._file_of.item(item)) >= 0:
            return self._files["pictures"], number, None
        if self._unpacked:
            return None
        number = int(self.index["starts"].searchsorted(item, "right")) - 1
        return self._files["tables"], number, tuple(self.index["spans"][item].tolist())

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
        if not (files := self._files.get("pictures")):
            return np.zeros(len(self), bool)
        return np.asarray((self._file_of >= 0) & (files.sizes[self._file_of] == MISSING))

    def read(self, item: int) -> bytes:
        reader = self.item_reader
        if not (place := self._place(item)):
            assert self._unpacked
            return self._unpacked.read(reader, int(item))
        files, number, span = place
        if span:
            return files.read_span(reader, number, span, item)
        head = self.index["heads"][number]
        return refuse_other_head(files.read(reader, number), head, lambda: files.where(number))

    def read_item(self, item: int) -> Item:
        if self.index_columns["size"] is not None:
            return super().read_item(item)
        data = self.read(item)
        return self._item(item, _size_in(data), lambda _: data)

    def wish(self, item: int, is_cached: bool) -> Wish | None:
        return super().wish(item, is_cached and self.index_columns["size"] is not None)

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
        if files := self._files.get("pictures"):
            found = as_column(files.names).take(pa.array(self._file_of, mask=self._file_of < 0))
            names = found.fill_null(names) if found.null_count else found
        return names.fill_null(self._rows.places()) if names.null_count else names

    def epoch_shares(self) -> list[Share]:
        return [Share(blocks=self._unpacked.blocks if self._unpacked else None)]

    def prepare_reading(self) -> None:
        if self._unpacked:
            self._unpacked.prepare()

    def caption_lookalikes(self) -> list[str]:
        own = self._rows.place(0).rpartition(",")[0].rpartition("/")[2]
        near = lookalikes_near([self.options.images or root_of(self.options)])
        of_tools = (".parquet", "state.json", "info.json")
        return [n for n in near if n.rpartition("/")[2] != own and not n.endswith(of_tools)]


class MeasuredTableSource(TableSource):
    """Its index also holds the sizes of the pictures inside its files."""

    @classmethod
    def scan(cls, options: TableOptions, previous: Index | None) -> Scan:
        scan = super().scan(options, previous)
        if scan is previous or not scan.facts["holder"]:
            return scan
        source = cls(options, cast(Index, scan), is_patient=True)
        source.prepare_reading()
        sizes = scan.arrays.get("sizes", np.zeros((1, 2), np.int32))[source._file_of]
        inside = np.flatnonzero(source._file_of < 0)
        for item in with_progress(inside.data, len(inside), "Reading image headers"):
            sizes[item] = _size_in(source.read(item))
        scan.arrays["item_sizes"] = sizes
        return scan


class RowsSource(Source):
    """A sample is a row."""

    options_type = TableOptions

    @classmethod
    def scan(cls, options: TableOptions, previous: Index | None) -> Scan:
        return scan_table(options, previous, wants_pictures=False)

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
