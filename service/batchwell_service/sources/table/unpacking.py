"""Unpacks the pictures of Parquet's row groups into the cache folder, where each can be read alone.

A group becomes one file: int64 offsets, one more than it has rows, and then the pictures.
"""

import contextlib
import functools
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np
import pyarrow as pa

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.index import LOCAL, Scan, Texts
from batchwell_service.data.reader import Reader
from batchwell_service.data.sampling import Blocks
from batchwell_service.data.scanning import in_parallel, with_progress
from batchwell_service.data.storage import open_store
from batchwell_service.sources.files import FileTable, refuse_unless_as_scanned
from batchwell_service.sources.table.storing import byte_spans
from batchwell_service.sources.tabular.file import TableFile
from batchwell_service.sources.tabular.tables import ParquetTable

FOLDER, VERSIONS = f"{LOCAL}unpacked", f"{LOCAL}versions"
WINDOWS_ON_DISK = 3  # the one in use, and those on either side, which look-ahead may reach
_SPAN = struct.Struct("<qq")
_LOCKS, _FOOTERS_KEPT = 64, 64
_BYTES_AT_ONCE, _SMALL_GROUP_BYTES = 4 << 20, 64 << 20


def bytes_of(
    parquet_table: ParquetTable, leaf: str, group: int, rows_at_once: int
) -> Iterator[pa.Array]:
    """`leaf` is a column of bytes, or the field of one."""
    with parquet_table.opened() as parquet:
        for batch in parquet.iter_batches(rows_at_once, [group], [leaf], use_threads=False):
            values = batch.column(0)
            values = values.flatten()[0] if pa.types.is_struct(values.type) else values
            yield values if values.type == pa.binary() else values.cast(pa.large_binary())


class Unpacked:
    """Any number of processes may share the folder. Whoever misses a group unpacks it."""

    def __init__(self, index: Scan, files: FileTable, max_disk: int | None) -> None:
        self._index, self._root, self._leaf = index, files.root, index.facts["leaf"]
        self._files, self._versions = files, Texts(index.arrays, VERSIONS)
        self._folder = Path(Texts(index.arrays, FOLDER)[0])
        self.firsts: Array = index["groups.firsts"]  # with the end of the last
        self.sizes: Array = index["groups.sizes"]
        self.max_disk = max_disk if max_disk and max_disk < self.sizes.sum() else None
        window = self.max_disk and self.max_disk // WINDOWS_ON_DISK
        self.blocks = Blocks(self.firsts[:-1], self.sizes, window) if window else None
        self._store = open_store(self._root)
        self._table = functools.lru_cache(_FOOTERS_KEPT)(self._open_table)

    def read(self, reader: Reader, item: int) -> bytes:
        group = int(self.firsts.searchsorted(item, "right")) - 1
        while True:
            with contextlib.suppress(FileNotFoundError):
                return reader.logged("groups", item, lambda: self._read(group, item))
            steps = self._unpack(group)
            while reader.watched(functools.partial(next, steps, False)):
                pass

    def _read(self, group: int, item: int) -> bytes:
        descriptor = os.open(self._folder / self._name(group), os.O_RDONLY)
        try:
            place = 8 * (item - int(self.firsts[group]))
            start, end = _SPAN.unpack(os.pread(descriptor, _SPAN.size, place))
            return os.pread(descriptor, end - start, start)
        finally:
            os.close(descriptor)

    def prepare(self) -> None:
        """Unpacks all, if all may stay. A shuffled epoch's first batches would wait for it."""
        names = [self._name(group) for group in range(len(self.sizes))]
        self._folder.mkdir(parents=True, exist_ok=True)
        present = {each.name for each in self._held()}
        for outdated in present.difference(names, (f"{name}.draft" for name in names)):
            (self._folder / outdated).unlink(missing_ok=True)
        missing = [group for group, name in enumerate(names) if name not in present]
        needed = int(self.sizes[missing].sum())
        if self.max_disk:
            needed = self.max_disk - int(self.sizes.sum() - needed)
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise InvalidInput(
                f"its pictures need {needed / 1e9:.1f}GB in {self._folder.parent}, where "
                f"{free / 1e9:.1f}GB are free; choose another --cache-dir, or give the source a "
                f"{'lower ' if self.max_disk else ''}'max_disk'"
            )
        if missing and not self.max_disk:
            with self.patient():
                threads = 4 if self.sizes.max() < _SMALL_GROUP_BYTES else 1  # each holds a page
                done = in_parallel(lambda group: all(self._unpack(group)), missing, threads)
                list(with_progress(done, len(missing), "Unpacking row groups"))

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        """For a start, which waits a server's troubles out."""
        hasty, self._store = self._store, open_store(self._root, is_patient=True)
        try:
            yield
        finally:
            self._store.close()
            self._store = hasty
            self._table.cache_clear()

    def _name(self, group: int) -> str:
        file, number = self._index["groups.places"][group].tolist()
        return f"{self._versions[file]}-{number}"

    def _open_table(self, file: int) -> ParquetTable:
        return ParquetTable(
            TableFile(self._store, self._files.names[file], self._files.entry(file))
        )

    def _unpack(self, group: int) -> Iterator[bool]:
        """In steps, so that a worker's supervisor sees it go on."""
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._folder / f"{group % _LOCKS}.lock")
        while not lock.is_locked:
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0.5, poll_interval=0.005)
            yield True
        path = self._folder / self._name(group)
        draft = path.with_suffix(".draft")
        try:
            if not path.exists():
                yield from self._write(group, draft)
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
            lock.release()
            pa.default_memory_pool().release_unused()

    def _write(self, group: int, draft: Path) -> Iterator[bool]:
        file, number = self._index["groups.places"][group].tolist()
        name, entry = self._files.names[file], self._files.entry(file)
        count, size = int(self.firsts[group + 1] - self.firsts[group]), int(self.sizes[group])
        refuse_unless_as_scanned(self._store, name, entry)
        with draft.open("wb") as out:
            out.truncate(size)  # so that others count it
            self._make_room()
            offsets = [np.array([out.seek(8 * (count + 1))], np.int64)]
            rows_at_once = max(_BYTES_AT_ONCE * count // size, 1)
            for values in bytes_of(self._table(file), self._leaf, number, rows_at_once):
                starts, data = byte_spans(values)
                offsets.append(starts[1:] - starts[0] + out.tell())
                out.write(data[starts[0] : starts[-1]])
                yield True
            out.truncate()
            out.seek(0)
            out.write(np.concatenate(offsets).astype("<i8").tobytes())
            out.flush()
            os.fsync(out.fileno())
        refuse_unless_as_scanned(self._store, name, entry)

    def _held(self) -> list[os.DirEntry[str]]:
        with os.scandir(self._folder) as found:
            return [each for each in found if not each.name.endswith(".lock")]

    def _make_room(self) -> None:
        """The oldest go first, since an epoch is done with their window."""
        held = []
        for each in self._held() if self.max_disk else ():
            with contextlib.suppress(FileNotFoundError):
                held.append((each.stat().st_mtime_ns, each.stat().st_size, each.name))
        excess = sum(size for _, size, _ in held) - (self.max_disk or 0)
        for _, size, name in sorted(held):
            if excess > 0 and not name.endswith(".draft"):
                (self._folder / name).unlink(missing_ok=True)
                excess -= size
