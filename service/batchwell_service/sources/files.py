"""A table of files under one folder, each read only while it is as the scan found it."""

import errno
import os
import stat
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from batchwell._errors import BadSample, Changed, InvalidInput
from batchwell._wire.batch import Array
from batchwell_service.index import LOCAL, Index, Texts, pack_texts
from batchwell_service.reads import logged_read

MISSING = -1
MAX_FILE_BYTES = 1 << 30
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


def require_folder(path: Path, option: str) -> None:
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise InvalidInput(f"{path} {problem}; correct the option {option!r}")


def stat_files(root: Path, names: Sequence[str]) -> tuple[Array, Array]:
    """Sizes and modification times. An empty name stands for a file known to be missing."""
    sizes, mtimes = np.full(len(names), MISSING, np.int64), np.zeros(len(names), np.int64)
    prefix = os.path.join(root, "")
    for number, name in enumerate(names):
        try:
            status = os.stat(prefix + name)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise
        else:
            if stat.S_ISREG(status.st_mode):
                sizes[number], mtimes[number] = status.st_size, status.st_mtime_ns
    return sizes, mtimes


def pack_files(table: str, names: Sequence[str], sizes: Array, mtimes: Array) -> dict[str, Array]:
    stats = {f"{table}.sizes": sizes, f"{LOCAL}{table}.mtimes": mtimes}
    return pack_texts(f"{table}.names", names) | stats


class FileTable:
    def __init__(self, index: Index, table: str, root: Path) -> None:
        self.names = Texts(index.arrays, f"{table}.names")
        self.sizes = index[f"{table}.sizes"]
        self._mtimes = index[f"{LOCAL}{table}.mtimes"]
        self._table, self._root = table, root

    def is_current(self) -> bool:
        sizes, mtimes = stat_files(self._root, self.names.all())
        return np.array_equal(sizes, self.sizes) and np.array_equal(mtimes, self._mtimes)

    def read(self, number: int) -> bytes:
        return logged_read(self._table, number, lambda: self._read(number))

    def _read(self, number: int) -> bytes:
        size = self.sizes[number]
        if size == MISSING:
            raise BadSample("the file is missing")
        if size > MAX_FILE_BYTES:
            raise BadSample("the file is over the limit of 1 GiB")
        path = os.path.join(self._root, self.names[number])
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.readall()
                status = os.fstat(file.fileno())  # after the read, to catch a write during it
        except (FileNotFoundError, NotADirectoryError):
            if self._is_unmounted():
                raise OSError(f"{self._root} is gone or empty; is its disk mounted?") from None
            raise BadSample("the file is missing") from None
        if (len(data), status.st_mtime_ns) != (size, self._mtimes[number]):
            raise Changed(
                f"{path} has changed since it was scanned; restart the gateway and the workers "
                "to use the data as they are now"
            )
        return data

    def _is_unmounted(self) -> bool:
        """Whether a spread of the table's other files has vanished too."""
        present = np.flatnonzero(self.sizes != MISSING)
        sample = present[np.linspace(0, len(present) - 1, 16).astype(int)]
        sizes, _ = stat_files(self._root, [self.names[number] for number in sample])
        return bool((sizes == MISSING).all())
