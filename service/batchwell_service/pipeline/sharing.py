"""Takes a pipeline's indexes from the index store, and publishes them there.

The store holds indexes and fingerprints only. Options, paths to read and code come from each
machine's own pipelines file.
"""

import contextlib
import itertools
import logging
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from batchwell import __version__
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import Url
from batchwell_service.data import index_cache
from batchwell_service.data.index import Index, Scan, Texts
from batchwell_service.data.index_store import Blob, Damaged, IndexStore, Record, store_location
from batchwell_service.data.storage import Location, below
from batchwell_service.pipeline.config import NEWEST, SCAN, PipelineSpec
from batchwell_service.pipeline.sourcing import Sourcing
from batchwell_service.sources import survey
from batchwell_service.sources.files import FileTable
from batchwell_service.sources.fitting import copied_tables, fit

log = logging.getLogger("batchwell")

_PATTERN = re.compile(r"[^/]*[*?\[{].*")
_MEND = "run `batchwell index` to mend that"


class Slot(NamedTuple):
    """One of a pipeline's indexes."""

    key: str | None  # in a record; None where the user's code makes it, and may hold any path
    settings: list[object]  # which name it in the cache folder
    source: Sourcing | None  # None for the recipe's and the choice's


class Sharing(contextlib.AbstractContextManager["Sharing"]):
    def __init__(self, spec: PipelineSpec, slots: list[Slot], cache_dir: Path) -> None:
        """The first slot is that of the whole source."""
        assert spec.store and slots[0].source
        self._name, self._wanted = spec.name, spec.store.wanted
        self._store = IndexStore(store_location(spec.store.location), cache_dir)
        self._cache_dir, self._slots, self._where = cache_dir, slots, str(self._store.location)
        layouts = [_layout(each.options.locations()) for each in slots[0].source]
        self._written = fingerprint(spec.written_source, layouts)
        self._folder = fingerprint(self._name)
        source = [__version__, slots[0].source.settings(is_portable=True)]
        self._newest = f"{self._folder}/newest-{fingerprint(source, self._written)}"
        self._last = f"{self._folder}/last-{fingerprint(source)}"  # however its paths are spelt

    def __exit__(self, *_: object) -> None:
        self._store.close()

    def take(self) -> dict[str, Index]:
        """The indexes that need no scan, by their source's `where`.

        Others are left in the cache folder, so that a scan reads only what they lack.
        """
        taken = {}
        try:
            record, is_trusted = self._choose()
            for slot in self._slots:
                if record and (index := self._take(slot, record, is_trusted)) and slot.source:
                    taken[slot.source.where] = index
        except OSError as error:
            self._warn(f"{error}; {_MEND}" if isinstance(error, Damaged) else str(error))
        if taken and record:
            when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(record.began))
            log.info("pipeline %r takes the index of %s from %s", self._name, when, self._where)
        return taken

    def indexes_of(self, version: str) -> list[Index] | None:
        """None unless the store has them all. Raises Changed if they do not fit the files."""
        if not (record := self._store.record(f"{self._folder}/{version}")):
            return None
        if not all(slot.key in record.indexes for slot in self._slots):
            return None
        indexes = []
        for slot in self._slots:
            index, stored, roots = self._fetch(slot, record.indexes[str(slot.key)])
            if slot.source and roots:
                fit(slot.source.type, slot.source.options, stored, copied_tables(stored, roots))
            indexes.append(self._as_index(stored, index))
        return indexes

    def publish(self, version: str, indexes: Sequence[Index], began: float) -> None:
        """Only a scan that was asked for replaces anything.

        A machine that starts may see half a copy of the data, which must not become everyone's.
        """
        replaces = self._wanted == SCAN
        pairs = zip(self._slots, indexes, strict=True)
        own = {slot.key: index for slot, index in pairs if slot.key}
        newest = self._whole(self._newest)
        # A scan that began after ours has ended before it. A time to come is a wrong clock's.
        is_overtaken = newest and began < newest.began <= time.time()
        names = [self._last, self._newest] * (not newest or (replaces and not is_overtaken))
        if replaces or not self._whole(f"{self._folder}/{version}"):
            names.insert(0, f"{self._folder}/{version}")
        if not (own and names):
            return
        self.refuse_data_folder(indexes)
        known = newest.indexes if newest and not replaces else {}
        blobs = {
            key: known[key]
            if key in known and known[key].content == index.content
            else self._store.upload(index)
            for key, index in own.items()
        }
        if newest and not replaces:  # or it would count as a later scan than the newest
            began = min(began, newest.began)
        for name in names:
            self._store.write_record(name, Record(self._written, began, blobs))

    @property
    def has_indexes(self) -> bool:
        return any(slot.key for slot in self._slots)

    def refuse_data_folder(self, indexes: Sequence[Index] = ()) -> None:
        """Only the indexes tell where links, and the names in a table, lead."""
        places, store = [], _resolved(self._store.location)
        for slot, index in itertools.zip_longest(self._slots, indexes):
            if not (source := slot.source):
                continue
            with contextlib.suppress(InvalidInput):  # the scan will tell of it
                places += source.type.data_folders(source.options)
            roots = source.type.file_roots(source.options, index) if index else {}
            for table, root in roots.items():
                names = Texts(index.arrays, f"{table}.names")
                folders = {name.rpartition("/")[0] for name in names}
                # One shard or table does not make the folder that it lies in the data's.
                folders -= {""} if table in ("shards", "tables") else set()
                places += [below(root, folder) for folder in sorted(folders)]
        for place in places:
            if store.startswith(_resolved(place)):
                raise InvalidInput(
                    f"--index-store {self._where} lies inside the data at {place}, which are "
                    "never written to; choose a place outside them"
                )

    def _choose(self) -> tuple[Record | None, bool]:
        """And whether it stands in for a scan."""
        newest = self._store.record(self._newest)
        if self._wanted == NEWEST and newest:
            return newest, True
        if self._wanted not in (NEWEST, SCAN) and (
            agreed := self._store.record(f"{self._folder}/{self._wanted}")
        ):
            if agreed.written != self._written:
                return agreed, False
            # One who was cut off may hear of a reload after the one that followed it.
            return newest if newest and newest.began > agreed.began else agreed, True
        if self._wanted != SCAN and self.has_indexes:
            log.info(
                "pipeline %r: %s has no index of this source, as it is written here, from "
                "Batchwell %s, so this machine scans",
                *(self._name, self._where, __version__),
            )
        return newest or self._store.record(self._last), False

    def _take(self, slot: Slot, record: Record, is_trusted: bool) -> Index | None:
        if not (blob := record.indexes.get(slot.key or "")):
            return None
        own_time = index_cache.time_of(slot.settings, self._cache_dir)
        is_newer = own_time is None or own_time < record.began
        if not (is_trusted or is_newer):
            return None
        index, stored, roots = self._fetch(slot, blob)
        source = slot.source

        def propose() -> None:
            index_cache.propose(self._as_index(stored, index), slot.settings, self._cache_dir)

        try:
            grounds = source.grounds() if source else []
            # A scan goes on from sizes and times, which other data can have too.
            if (is_home := survey.is_home(grounds, stored)) and own_time is None:
                propose()
                if not is_trusted:
                    return None
            copied = copied_tables(stored, roots)
            for each in copied.values() if is_trusted else ():
                each.ask_ahead()  # while this process lists the folders
            grown = survey.compare(grounds, stored)
            if source and (copied or not is_home):
                source.type.refuse_other_contents(source.options, stored)
            if is_newer and not copied:
                propose()
            if not (is_trusted and roots and source):
                return None
            for table, root in roots.items():
                FileTable(stored, table, root).refuse_arrivals()
            fit(source.type, source.options, stored, copied)
        except (Changed, InvalidInput) as error:
            if is_trusted:
                self._warn(f"{error}; if the data have changed for all, {_MEND}")
            return None
        for folder in grown[:1]:
            log.warning(
                "pipeline %r: files have come or gone in %s since it was indexed; they count "
                "after `batchwell reload`",
                *(self._name, folder),
            )
        if copied:
            log.info(
                "pipeline %r: its files have other times than the stored index, but the same "
                "sizes and checksum, so they count as a copy",
                self._name,
            )
        return self._as_index(stored, index)

    def _fetch(self, slot: Slot, blob: Blob) -> tuple[Index, Scan, dict[str, Location]]:
        """The index as it is stored, the same with this machine's places, and its files' roots."""
        stored, source = (index := self._store.fetch(blob)).as_scan(), slot.source
        if not source:
            return index, stored, {}
        source.type.settle_index(source.options, stored, self._cache_dir)
        return index, stored, source.type.file_roots(source.options, stored)

    def _as_index(self, stored: Scan, fetched: Index) -> Index:
        is_as_fetched = all(it is fetched[name] for name, it in stored.arrays.items())
        return fetched if is_as_fetched else self._store.keep(stored)

    def _whole(self, name: str) -> Record | None:
        with contextlib.suppress(Damaged):
            return self._store.record(name)
        return None

    def _warn(self, reason: str) -> None:
        log.warning(
            "pipeline %r is scanned here, since its index in %s cannot be used: %s",
            *(self._name, self._where, reason),
        )


def _layout(places: list[Location]) -> list[object]:
    """What no mount changes: patterns, files' names, and the way from one place to the next.

    A start checks only the pictures, and another shard or table may lie beside the scanned one.
    """
    texts = [f"/{place}" for place in places]
    files = [str(it) for it in places if isinstance(it, Url) or os.path.isfile(it)]
    return [
        [_PATTERN.findall(text) for text in texts],
        [os.path.basename(file) for file in files],
        [os.path.relpath(*pair) for pair in itertools.pairwise(texts)],
    ]


def _resolved(location: Location) -> str:
    """With a slash at its end. A pattern stands for the folder that it begins in."""
    if isinstance(location, Url):
        return re.sub("/+", "/", f"{_PATTERN.sub('', str(location))}/")
    fixed = location if location.exists() else _PATTERN.sub("", str(location))
    return os.path.join(os.path.realpath(fixed), "")
