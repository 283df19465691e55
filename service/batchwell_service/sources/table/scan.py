"""Builds the `table` source's index."""

import contextlib
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.findings import finding
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.columns import TEXT, Column, encoded, retyped
from batchwell_service.data.index import LOCAL, Index, Scan, Texts, pack_texts
from batchwell_service.data.index_cache import scans_cache_dir
from batchwell_service.data.scanning import in_parallel, with_progress
from batchwell_service.data.storage import MISSING, Entry, Location, Store, open_store
from batchwell_service.sources.annotations import note_no_classes
from batchwell_service.sources.files import fate_of_missing, pack_files, require_folder
from batchwell_service.sources.heads import heads_checksum
from batchwell_service.sources.labels import by_value, class_name, refuse_other_numbers, unlabelled
from batchwell_service.sources.patterns import split_pattern
from batchwell_service.sources.splits import training_files
from batchwell_service.sources.survey import Ground, Listing, by_folder
from batchwell_service.sources.table import embedded, named
from batchwell_service.sources.table.finding import Found, find_tables
from batchwell_service.sources.table.options import TableOptions
from batchwell_service.sources.table.roles import find_roles, partitions
from batchwell_service.sources.table.storing import store_batches, stored_table
from batchwell_service.sources.table.unpacking import FOLDER, VERSIONS, WINDOWS_ON_DISK
from batchwell_service.sources.tabular.file import FORMATS, TableFile, find_column
from batchwell_service.sources.tabular.tables import Table, open_tables, reading

CONTENT = f"{LOCAL}content"  # local, since Arrow's releases may lay the same values out differently
_REQUESTED = f"{LOCAL}requested"


def root_of(options: TableOptions) -> Location:
    return split_pattern(options.path, FORMATS)[0]


def scan_table(options: TableOptions, previous: Index | None, wants_pictures: bool) -> Scan:
    root, pattern = split_pattern(options.path, FORMATS)
    if isinstance(options.images, Path):
        require_folder(options.images, "images")
    with contextlib.ExitStack() as stack:

        def opened(location: Location) -> Store:
            return stack.enter_context(open_store(location, is_patient=True))

        store = opened(root)
        found = find_tables(store, pattern, options)
        if training := _training_files(options):
            theirs = opened(training[0])
            stats = ((name, theirs.stat(name)) for name in training[1])
            twins = [TableFile(theirs, name, entry) for name, entry in stats if entry]
            found = Found(found.own, [f for f in twins if f.format == found.own[0].format])
        versions = [_version(file) for file in (*found.own, *found.of_other_splits)]
        stamp = fingerprint(versions, str(scans_cache_dir()))
        beside = opened(options.images) if options.images else store
        if previous and previous.stamp == stamp and _has_same_files(previous, beside):
            return previous
        scan = _Scanner(options, found, wants_pictures).scan(beside, previous)
    scan.arrays |= pack_texts(VERSIONS, versions)
    return scan.stamped(stamp)


def grounds_of(options: TableOptions) -> list[Ground]:
    root, pattern = split_pattern(options.path, FORMATS)

    def listing(store: Store) -> Listing:
        return by_folder(
            file.name for files in find_tables(store, pattern, options) for file in files
        )

    def holds_pictures(store: Store, name: str) -> bool:
        file = TableFile(store, name, store.stat(name) or Entry(0, 0))
        is_binary = file.format in ("Parquet", "Arrow")
        return is_binary and "binary" in str(open_tables([file], options, (), ())[0].schema.types)

    grounds = [Ground(root, listing, list, holds_pictures)]
    if training := _training_files(options):
        grounds.append(Ground(training[0], lambda _: by_folder(training[1]), list, holds_pictures))
    return grounds


def _training_files(options: TableOptions) -> tuple[Location, list[str]] | None:
    return None if options.split or options.classes else training_files(options.path, FORMATS)


def unpacking_folder(options: TableOptions, leaf: str, cache_dir: Path) -> dict[str, Array]:
    name = fingerprint(options.model_dump(mode="json", include={"path", "split", "max_disk"}), leaf)
    return pack_texts(FOLDER, [str(cache_dir.expanduser().absolute() / "unpacked" / name)])


def _version(file: TableFile) -> str:
    state = repr(file.entry).encode() if file.store.is_remote else file.store.version(file.name)
    return fingerprint(file.name, state)[:16]


def _has_same_files(index: Index, store: Store) -> bool:
    if f"{_REQUESTED}.bytes" not in index.arrays:
        return True
    packed = pack_files("pictures", *named.locate(store, Texts(index.arrays, _REQUESTED)))
    return all(np.array_equal(array, index[name]) for name, array in packed.items())


class _Scanner:
    def __init__(self, options: TableOptions, found: Found, wants_pictures: bool) -> None:
        self._options, self._found, self._wants_pictures = options, found, wants_pictures
        self._tables = self._open(found.own)
        if not self._tables[0].schema.names:
            raise InvalidInput(
                f"{found.own[0].where} is empty; fill it, or correct the option 'path'"
            )
        self._roles = find_roles(self._tables, options, self._wants_pictures)
        self._scan = Scan("", facts={"notices": [], "holder": ""})

    def _open(self, files: Sequence[TableFile]) -> list[Table]:
        options = self._options
        known = [*options.image_fields, *options.label_fields, *options.caption_fields]
        texts = [*options.caption_fields, *(options.image_fields[:-3] or options.image_fields)]
        return open_tables(files, options, known, texts)

    def scan(self, beside: Store, previous: Index | None) -> Scan:
        scan, roles, files = self._scan, self._roles, self._found.own
        counts = [0] * len(files)
        schema = self._stored_schema()
        scan.arrays[CONTENT], profile = store_batches(schema, self._batches(schema, counts))
        if not sum(counts):
            raise InvalidInput(
                f"{files[0].where} has no rows; fill it, or correct the option 'path'"
            )
        table, names = stored_table(scan[CONTENT]), [file.name for file in files]
        scan.arrays["starts"] = np.cumsum([0, *counts])
        scan.arrays |= pack_files("tables", names, [file.entry for file in files])
        if files[0].format not in ("Parquet", "Arrow"):  # a text's size changes with its line ends
            scan.arrays[f"{LOCAL}tables.sizes"] = scan.arrays.pop("tables.sizes")
        label = self._label(table)
        scan.facts |= {
            "roles": {"picture": roles.picture, "label": label, "caption": roles.caption},
            "forms": {field.name: profile.form(field) for field in schema},
        }
        scan.identity = fingerprint(counts, profile.digest())
        if roles.picture:
            self._find_pictures(table[roles.picture], beside, previous)
            self._note_what_is_unused(table)
        return scan

    def _stored_schema(self) -> pa.Schema:
        """Of a picture, only its name is kept."""
        roles = self._roles
        types = {n: kind for n, kind in roles.types.items() if n not in roles.further_pictures}
        types |= {name: values.type for name, values in partitions(self._tables).items()}
        return pa.schema(types | ({roles.picture: TEXT} if roles.picture else {}))

    def _batches(self, schema: pa.Schema, counts: list[int]) -> Iterator[pa.RecordBatch]:
        """Counts each file's rows on the way."""
        roles, by_folder = self._roles, partitions(self._tables)
        wanted = [name for name in schema.names if name in roles.types]
        if roles.picture and (kind := roles.types[roles.picture]) not in (TEXT, pa.int64()):
            if not pa.types.is_integer(kind):
                wanted.remove(roles.picture)
            wanted += [f"{roles.picture}.path"] if "path" in getattr(kind, "names", ()) else []

        def column(batch: pa.RecordBatch, file: int, field: pa.Field) -> pa.Array:
            if field.name in by_folder:
                return pa.repeat(by_folder[field.name][file], len(batch))
            if field.name == roles.picture and field.name not in wanted:
                has_path = f"{field.name}.path" in wanted
                values = (
                    pc.struct_field(batch[field.name], "path") if has_path else pa.nulls(len(batch))
                )
                return values.cast(TEXT)
            return batch[field.name].cast(field.type, safe=False)

        def converted(file: int) -> Iterator[pa.RecordBatch]:
            for batch in self._tables[file].batches(wanted):
                counts[file] += len(batch)
                with reading(self._tables[file].file):
                    yield pa.record_batch([column(batch, file, each) for each in schema], schema)

        each: Any = map(converted, range(len(counts)))
        if self._found.own[0].store.is_remote and len(counts) > 1:
            each = in_parallel(lambda file: list(converted(file)), range(len(counts)), threads=4)
        for batches in with_progress(each, len(counts), "Reading tables"):
            yield from batches

    def _label(self, table: pa.Table) -> str | None:
        """Adds the labels, and returns their column, if it holds classes."""
        options, name = self._options, self._roles.label
        if not name:
            if options.split and self._wants_pictures:
                theirs = self._labels_of_other_splits()
                if labelling := unlabelled(len(table), theirs, options.classes):
                    labelling.add_to(self._scan)
            return None
        declared = self._tables[0].feature(name).get("names") or ()
        for other in self._tables:
            if (other.feature(name).get("names") or ()) != declared:
                raise InvalidInput(
                    f"{self._tables[0].file.where} and {other.file.name!r} number their classes "
                    "differently; make each a source of a mix"
                )
        values: Sequence[Any] = [[]]
        codes = np.zeros(0, np.int32)
        if not pa.types.is_nested(table[name].type):
            values, codes = encoded(table[name])
        if not (labelling := by_value(values, codes, options.classes, self._widen, declared)):
            is_empty = table[name].null_count == len(table)
            if not is_empty and (options.label_field or self._wants_pictures):
                self._scan.facts["notices"] += note_no_classes(options.label_field, name)
            return None
        labelling.add_to(self._scan)
        return name

    def _labels_of_other_splits(self) -> set[str]:
        theirs = set[str]()
        wanted = [self._roles.label] if self._roles.label else self._options.label_fields
        for table in (
            table for file in self._found.of_other_splits for table in self._open([file])
        ):
            if (name := find_column(wanted, table.schema.names)) is not None:
                for batch in table.batches([name]):
                    values = batch[name].cast(retyped(batch[name].type)).unique().to_pylist()
                    theirs.update(filter(None, map(class_name, values)))
        return theirs

    def _widen(self, own: set[str]) -> set[str]:
        others, theirs = self._found.of_other_splits, self._labels_of_other_splits()
        if self._options.split or not others:
            return own | theirs
        refuse_other_numbers(own, theirs, str(self._options.path), others[0].where)
        return own

    def _find_pictures(self, names: Column, beside: Store, previous: Index | None) -> None:
        scan, options, column = self._scan, self._options, str(self._roles.picture)
        kind, is_inside = self._roles.types[column], np.zeros(len(names), bool)
        leaf = f"{column}.bytes" if "bytes" in getattr(kind, "names", ()) else column
        tables: Any = self._tables
        if leaf != column or kind == pa.large_binary():
            arrays: dict[str, Array] = {}
            if (holder := tables[0].file.format) == "Parquet":
                arrays, is_inside = embedded.row_groups(tables, leaf)
                self._plan_unpacking(arrays["groups.sizes"], leaf)
            elif holder == "Arrow":
                spans = (embedded.spans_in(table, column) for table in tables)
                arrays["spans"] = np.concatenate(
                    list(with_progress(spans, len(tables), "Indexing"))
                )
                is_inside = arrays["spans"][:, 1] > 0
            elif not names.null_count < len(names):
                raise InvalidInput(
                    f"{column!r} holds no paths; save pictures in Parquet, or as files"
                )
            if is_inside.any():
                scan.arrays |= arrays
                scan.facts |= {"holder": holder, "leaf": leaf}
                is_inside |= names.is_null().to_numpy()
        if not is_inside.all():
            self._find_files(names, is_inside, beside, previous)
        if options.max_disk and scan.facts["holder"] != "Parquet":
            raise InvalidInput(
                "'max_disk' is for pictures inside Parquet, which these are not; remove it"
            )

    def _plan_unpacking(self, sizes: Array, leaf: str) -> None:
        options = self._options
        if options.max_disk and options.max_disk < min(
            least := WINDOWS_ON_DISK * sizes.max(), sizes.sum()
        ):
            raise InvalidInput(
                f"'max_disk' must hold {WINDOWS_ON_DISK} row groups; raise it to "
                f"{-(-least // 10**6)}MB or more"
            )
        self._scan.arrays |= unpacking_folder(options, leaf, scans_cache_dir())

    def _find_files(
        self, names: Column, is_inside: Array, store: Store, previous: Index | None
    ) -> None:
        scan, places = self._scan, dict[str, int]()
        file_of, starts = np.full(len(names), -1, np.int32), scan["starts"].tolist()
        for file, start, end in zip(self._found.own, starts, starts[1:], strict=False):
            folder = "" if self._options.images else posixpath.dirname(file.name)
            rows = np.flatnonzero(~is_inside[start:end])
            written, codes = encoded(names.slice(start, end - start).take(rows))
            relative = (
                named.relative_name(store, folder, (name or "").strip()) for name in written
            )
            numbers = np.fromiter(
                (places.setdefault(name, len(places)) for name in relative), np.int32
            )
            file_of[start + rows] = numbers[codes]
        paths, states = named.locate(store, places)
        scan.arrays |= named.measure(store, paths, states, previous)
        scan.arrays |= pack_files("pictures", paths, states)
        scan.arrays |= pack_texts(_REQUESTED, places) | {"file_of": file_of}
        scan.identity = fingerprint(scan.identity, states[:, 0])
        scan.checksums |= heads_checksum(scan["heads"])
        missing = [paths[at] for at in np.flatnonzero(states[:, 0] == MISSING).tolist()]
        fate = fate_of_missing(self._options.skip_missing)
        scan.facts["notices"] += finding(missing, f"pictures are missing: they are {fate}")

    def _note_what_is_unused(self, table: pa.Table) -> None:
        roles, notices = self._roles, self._scan.facts["notices"]
        if roles.further_pictures:
            notices.append(
                f"the pictures in {roles.further_pictures[0]!r} are not read, only those in "
                "'image_field'"
            )
        others = [name for name in table.column_names if name != roles.picture]
        if others and not (roles.label or roles.caption):
            notices.append(
                "no column has a usual name for a label or a caption (found: "
                f"{', '.join(others[:20])}); if one holds them, name it in 'label_field' or "
                "'caption_field'"
            )
        if (
            roles.caption
            and pa.types.is_nested(kind := table[roles.caption].type)
            and kind != pa.large_list(TEXT)
        ):
            raise InvalidInput(
                f"{roles.caption!r} is not text; name the captions' column in 'caption_field'"
            )
