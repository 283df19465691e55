"""Opens an LMDB without locks, so that nothing is written beside it."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lmdb

from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.data.storage import Entry

_opened: "weakref.WeakValueDictionary[Path, Database]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


class Database:
    def __init__(self, file: Path, entry: Entry, readahead: bool) -> None:
        self.entry = entry
        foreign = InvalidInput(f"{file} is not an LMDB; correct the option 'path'")
        if not entry.size:
            raise foreign
        try:
            self._environment = lmdb.open(
                os.fspath(file), subdir=False, readonly=True, lock=False, readahead=readahead
            )
        except (lmdb.InvalidError, lmdb.VersionMismatchError, lmdb.CorruptedError):
            raise foreign from None
        except lmdb.Error as error:
            raise OSError(f"cannot open the LMDB {error}") from None
        self.close = weakref.finalize(self, self._environment.close)
        # Touching a mapped page that the file lacks would kill the process.
        pages = self._environment.info()["last_pgno"] + 1
        if pages * self._environment.stat()["psize"] > entry.size:
            self.close()
            raise InvalidInput(f"{file} is cut short; copy it again")

    def count(self) -> int:
        return int(self._environment.stat()["entries"])

    def all_keys(self) -> Iterator[bytes]:
        with self._reading() as transaction:
            yield from map(bytes, transaction.cursor().iternext(values=False))

    @contextlib.contextmanager
    def value(self, key: bytes) -> Iterator[memoryview | None]:
        """Valid only inside the block."""
        with self._reading() as transaction:
            is_possible = 0 < len(key) <= self._environment.max_key_size()
            yield transaction.get(key) if is_possible else None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Any]:
        try:
            with self._environment.begin(buffers=True) as transaction:
                yield transaction
        except (lmdb.CorruptedError, lmdb.PageNotFoundError) as error:
            raise BadSample(f"the LMDB is damaged ({error})") from None
        except lmdb.Error as error:
            raise OSError(f"cannot read the LMDB: {error}") from None


def open_database(file: Path, entry: Entry, readahead: bool = False) -> Database:
    """Shared, since a process may have an LMDB open only once."""
    file = file.resolve()
    with _opening:
        database = _opened.get(file)
        if database is None or database.entry != entry:
            if database:
                database.close()
            database = _opened[file] = Database(file, entry, readahead)
        return database
