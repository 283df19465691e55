"""A table of files under one root, each read only while it is as the scan found it."""

import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, Changed, InvalidInput
from batchwell_service.data.index import LOCAL, Scan, Texts, pack_texts
from batchwell_service.data.reader import Reader
from batchwell_service.data.scan_processes import Work, for_each_shard
from batchwell_service.data.scanning import CONCURRENT_READS, in_parallel, with_progress
from batchwell_service.data.storage import MISSING, Entry, Location, Store, Wish, open_store
from batchwell_service.data.storage.base import MAX_FILE_BYTES
from batchwell_service.sources.checksums import Parts

Span = tuple[int, int]  # start and length
Place = tuple["FileTable", int, Span | None]  # a file's number, and the part if not all of it
RESCAN = "to use the data as they are now, run `batchwell reload` or restart, and make a new loader"
MOST_ASKED_ONE_BY_ONE = 1000  # of remote files; more are listed
_LEAST_FOR_PROCESSES, _NAMES_AT_ONCE = 300_000, 16_384  # fewer files are asked before they start


def require_folder(path: Path, option: str) -> None:
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise InvalidInput(f"{path} {problem}; correct the option {option!r}")


def fate_of_missing(skip_missing: bool) -> str:
    return "left out" if skip_missing else "bad samples; set skip_missing: true to omit"


def states_of(store: Store, names: Texts | list[str]) -> Array:
    """A size and a stamp for each. On a disk, an empty name stands for a missing file."""
    if isinstance(names, Texts) and _are_for_processes(store, names):
        packed = b"".join(in_processes(_packed_states, store, names))
        return np.frombuffer(packed, np.int64).reshape(-1, 2)
    if not store.is_remote:
        return np.fromiter(store.stat_all(names), np.int64).reshape(-1, 2)
    entries = with_progress(in_parallel(store.stat, names, CONCURRENT_READS), len(names), "Listing")
    if store.can_list and len(names) > MOST_ASKED_ONE_BY_ONE:
        listed = dict(store.entries())
        entries = (listed.get(name) or store.stat(name) for name in names)
    return np.fromiter((each or (MISSING, 0) for each in entries), np.dtype((np.int64, 2)))


def in_processes(
    work: Callable[[Store, str], bytes], store: Store, names: Texts
) -> Iterator[bytes]:
    """For many quick steps on a disk. `work` gets some of the names, with a NUL between them."""
    jobs = [(0, some) for some in names.joined(_NAMES_AT_ONCE)]
    return for_each_shard(Work(work, store), jobs, threads=1, is_large=True)


def _are_for_processes(store: Store, names: Texts) -> bool:
    return not store.is_remote and len(names) >= _LEAST_FOR_PROCESSES


def _packed_states(store: Store, names: str) -> bytes:
    return states_of(store, names.split("\0")).tobytes()


def pack_files(table: str, names: Iterable[str], states: ArrayLike) -> dict[str, Array]:
    sizes, stamps = np.asarray(states, np.int64).T
    stats = {f"{table}.sizes": sizes} | pack_stamps(table, stamps)
    return pack_texts(f"{table}.names", names) | stats


def pack_stamps(table: str, mtimes: Array) -> dict[str, Array]:
    return {f"{LOCAL}{table}.mtimes": mtimes}


def changed(where: str) -> Changed:
    return Changed(f"{where} has changed since it was scanned; {RESCAN}")


def refuse_unless_as_scanned(store: Store, name: str, scanned: Entry) -> None:
    """For a file that a library reads."""
    if not (entry := store.stat(name)):
        raise OSError(f"{store.where(name)} is gone; is its disk mounted?")
    if entry != scanned:
        raise changed(store.where(name))


class FileTable:
    def __init__(self, index: Scan, table: str, root: Location, is_patient: bool = False) -> None:
        self.names = Texts(index.arrays, f"{table}.names")
        self.sizes = index[f"{table}.sizes"]
        self.stamps = index[f"{LOCAL}{table}.mtimes"]
        self._table, self.root, self._store = table, root, open_store(root, is_patient)
        self._asked: Future[Array] | None = None

    def is_current(self) -> bool:
        return np.array_equal(self._states_now(self.names).T, [self.sizes, self.stamps])

    def where(self, number: int) -> str:
        return self._store.where(self.names[number])

    def refuse_if_changed(self) -> None:
        states = self._states_now(self.names)
        self._refuse(
            np.arange(len(states)), states, states[:, 1] != self.stamps, " since it was scanned"
        )

    def ask_ahead(self) -> None:
        """Begins the work for the next `stamps_now` of all, if other processes would do it."""
        if _are_for_processes(self._store, self.names):
            self._asked = (pool := ThreadPoolExecutor(1)).submit(self._states_now, self.names)
            pool.shutdown(wait=False)

    def stamps_now(self, numbers: Array | None = None) -> Array:
        """Of these files, or of all. Raises Changed if one is gone or has another size."""
        names = self.names if numbers is None else [self.names[at] for at in numbers.tolist()]
        if numbers is None and (asked := self._asked):
            states, self._asked = asked.result(), None
        else:
            states = self._states_now(names)
        self._refuse(np.arange(len(states)) if numbers is None else numbers, states, False, "")
        return states[:, 1].copy()

    def refuse_arrivals(self) -> None:
        """Raises Changed if a file is here that the scan missed."""
        names = (self.names[at] for at in np.flatnonzero(self.sizes == MISSING).tolist())
        missed = list(filter(None, names))
        for at in np.flatnonzero(self._states_now(missed)[:, 0] != MISSING).tolist():
            raise Changed(f"{self._store.where(missed[at])} was missing when it was made")

    def _refuse(self, numbers: Array, states: Array, is_touched: Array | bool, since: str) -> None:
        sizes = self.sizes[numbers]
        for at in np.flatnonzero((sizes != MISSING) & ((states[:, 0] != sizes) | is_touched)):
            fate = "is gone" if states[at, 0] == MISSING else "has changed"
            raise Changed(f"{self.where(int(numbers[at]))} {fate}{since}")

    def _states_now(self, names: Texts | list[str]) -> Array:
        return states_of(open_store(self.root, is_patient=True), names)

    def entry(self, number: int) -> Entry:
        return Entry(int(self.sizes[number]), int(self.stamps[number]))

    def entries(self) -> Iterator[tuple[str, Entry]]:
        states = map(Entry, self.sizes.tolist(), self.stamps.tolist())
        return zip(self.names, states, strict=True)

    def read(self, reader: Reader, number: int) -> bytes:
        return reader.logged(self._table, number, lambda: self._take(reader, number, None))

    def read_span(self, reader: Reader, number: int, span: Span, item: int) -> bytes:
        """One item of a file that holds many."""
        return reader.logged("members", int(item), lambda: self._take(reader, number, span))

    def _take(self, reader: Reader, number: int, span: Span | None) -> bytes:
        if not self._store.is_remote:
            return self._read(number, span)
        return reader.ahead.take((self, number, span), lambda: self._read(number, span))

    def parts(self) -> Parts:
        def read(number: int, start: int, length: int) -> bytes:
            if self._store.can_list:
                return self._read(number, (start, length))
            return self._read(number, (0, start + length))[start:]  # a web server may lack ranges

        return Parts(self.sizes, read, self._named_version, self._store.is_remote)

    def parts_within(self, starts: Array, spans: Array) -> Parts:
        """For files that hold many items: file i has the spans from `starts[i]` on."""
        numbers = np.repeat(np.arange(len(self.sizes), dtype=np.int32), np.diff(starts))

        def read(part: int, start: int, length: int) -> bytes:
            return self._read(int(numbers[part]), (int(spans[part, 0]) + start, length))

        def version(part: int) -> object:
            return self._named_version(int(numbers[part])), int(spans[part, 0])

        return Parts(spans[:, 1], read, version, self._store.is_remote)

    def _named_version(self, number: int) -> object:
        name = self.names[number]
        return name, self._scanned(number) if self._store.is_remote else self._store.version(name)

    def _scanned(self, number: int) -> bytes:
        return repr(self.entry(number)).encode()

    def version(
        self, reader: Reader, number: int, is_cached: bool, span: Span | None = None
    ) -> bytes:
        ask = functools.partial(self._store.version, self.names[number])
        if not self._store.is_remote:
            return reader.watched(ask)
        if is_cached:
            return reader.watched(lambda: reader.ahead.take((self, number, span, "version"), ask))
        return self._scanned(number)  # the read that follows refuses any other version

    def wish(self, number: int, is_cached: bool, span: Span | None = None) -> Wish | None:
        """What to read ahead for a coming sample, if it is worth a thread."""
        if not self._store.is_remote:
            return None
        if is_cached:
            ask = functools.partial(self._store.version, self.names[number])
            return Wish((self, number, span, "version"), 0, ask)
        size = span[1] if span else int(self.sizes[number])
        return Wish((self, number, span), size, functools.partial(self._read, number, span))

    def _read(self, number: int, span: Span | None) -> bytes:
        size, name = self.sizes[number], self.names[number]
        if size == MISSING:
            raise BadSample("the file is missing")
        length = span[1] if span else size
        if length > MAX_FILE_BYTES:
            raise BadSample("the file is over the limit of 1 GiB")
        if span and not length:
            return b""
        try:
            whole = () if self._store.is_remote else (0, int(size))  # spares a disk one fstat
            data, entry = self._store.read(name, *span or whole)
        except (FileNotFoundError, NotADirectoryError):
            if self._is_unmounted(number):
                where = self._store.where(posixpath.dirname(name))
                raise OSError(f"{where} is gone or empty; is its disk mounted?") from None
            raise BadSample("the file is missing") from None
        scanned = (size, self.stamps[number])
        if (len(data), *entry) != (length, *scanned):
            # An answer without a length ends alike whether it is whole or was broken off.
            if len(data) < length and self._store.stat(name) == scanned:
                raise OSError(f"cannot read {self._store.where(name)}: the answer was cut short")
            raise changed(self._store.where(name))
        return data

    def _is_unmounted(self, number: int) -> bool:
        """Whether other files of its folder have vanished too, or if it has none, the table's."""
        folder = posixpath.dirname(self.names[number])
        present = np.flatnonzero(self.sizes != MISSING)
        here = int(np.searchsorted(present, number))
        spread = np.linspace(0, len(present) - 1, 16).astype(int)
        others = {*present[spread], *present[max(here - 8, 0) : here + 8]} - {number}
        names = [self.names[other] for other in others]
        beside = [name for name in names if posixpath.dirname(name) == folder]
        return not any(map(self._store.stat, beside or names))
