"""Files on a local or mounted disk."""

import contextlib
import errno
import glob
import itertools
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from batchwell_service.data.scanning import in_parallel_if_slow
from batchwell_service.data.storage.base import MISSING, Entry, Files, Store, is_junk

_STATS_AT_ONCE = 8
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class DiskStore(Store):
    root: Path

    def __init__(self, root: Path) -> None:
        self.root, self._prefix = root, os.path.join(root, "")

    def where(self, name: str = "") -> str:
        return self._prefix + name if name else str(self.root)

    def walk(self) -> Iterator[tuple[str, Files]]:
        for folder, found in self._folders(""):
            files, (kept, asked) = Files(), itertools.tee(found)
            states = self.stat_all(folder + each.name for each in asked)
            for each, size, stamp in zip(kept, states, states, strict=True):
                if size != MISSING or each.is_symlink():
                    files.add(each.name, Entry(size, stamp))
            yield folder, files

    def names(self, top: str = "") -> Iterator[tuple[str, list[str]]]:
        return ((folder, [each.name for each in found]) for folder, found in self._folders(top))

    def _folders(self, top: str) -> Iterator[tuple[str, Iterator[os.DirEntry[str]]]]:
        """Each with what is neither a folder nor junk, which the caller takes in full."""
        pending: list[tuple[str, frozenset[tuple[int, int]]]] = [(top, frozenset())]

        def entries(folder: str, above: frozenset[tuple[int, int]]) -> Iterator[os.DirEntry[str]]:
            with os.scandir(self._prefix + folder) as found:
                for each in found:
                    if is_junk(each.name):
                        continue
                    if each.is_file(follow_symlinks=False) or not os.path.isdir(each):
                        yield each
                    else:
                        pending.append((f"{folder}{each.name}/", above))

        while pending:
            folder, above = pending.pop()
            status = os.stat(self._prefix + folder)
            if (inode := (status.st_dev, status.st_ino)) not in above:  # or it is a link back up
                yield folder, entries(folder, above | {inode})

    def children(self, folder: str = "") -> tuple[list[str], list[str]]:
        with os.scandir(self._prefix + folder) as found:
            kept = sorted((each.name, each.is_dir()) for each in found if not is_junk(each.name))
        return [name for name, is_dir in kept if is_dir], [n for n, is_dir in kept if not is_dir]

    def glob(self, pattern: str) -> list[str]:
        names = glob.glob(pattern, root_dir=self.root, recursive=True)
        return sorted(n for n in names if not any(map(is_junk, n.split("/"))) and self.stat(n))

    def stat(self, name: str) -> Entry | None:
        try:
            status = os.stat(self._prefix + name)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise
            return None
        return Entry(status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None

    def version(self, name: str) -> bytes:
        return b"%d %d %d" % stamp_of(self._prefix + name)

    def stat_all(self, names: Iterable[str]) -> Iterator[int]:
        """Most of a second start. So the root's path is resolved once, and no Entry is made."""
        try:
            root = os.open(self._prefix, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:  # it is absent, or may be entered but not listed
            yield from super().stat_all(names)
            return

        def states(some: list[str]) -> list[int]:
            found: list[int] = []
            for name in some:
                try:
                    status = os.stat(name.lstrip("/"), dir_fd=root)
                except OSError:
                    found += self.stat(name) or (MISSING, 0)  # whose error has the whole path
                    continue
                is_file = stat.S_ISREG(status.st_mode)
                found += (status.st_size, status.st_mtime_ns) if is_file else (MISSING, 0)
            return found

        remaining = iter(names)
        chunks = iter(lambda: list(itertools.islice(remaining, _STATS_AT_ONCE)), [])
        try:
            yield from itertools.chain.from_iterable(in_parallel_if_slow(states, chunks))
        finally:
            os.close(root)

    def read(self, name: str, start: int = 0, length: int | None = None) -> tuple[bytes, Entry]:
        descriptor = os.open(self._prefix + name, os.O_RDONLY)
        try:
            length = os.fstat(descriptor).st_size if length is None else length
            data = os.pread(descriptor, length, start)
            while len(data) < length and (
                more := os.pread(descriptor, length - len(data), start + len(data))
            ):
                data += more
            status = os.fstat(descriptor)  # after the read, to catch a write during it
        finally:
            os.close(descriptor)
        return data, Entry(status.st_size, status.st_mtime_ns)

    def write(self, name: str, data: bytes) -> None:
        with replacing(self.root / name) as file:
            file.write(data)

    def open(self, name: str, size: int, reads_ahead: bool = True) -> BinaryIO:
        return open(self._prefix + name, "rb", buffering=-1 if reads_ahead else 0)


def stamp_of(path: str | Path) -> tuple[int, int, int]:
    """Changes whenever the file does. All 0 if it is no regular file.

    A copy may be given the old size and modification time, but not the old ctime.
    """
    try:
        status = os.stat(path)
    except OSError:  # a read will tell why
        return 0, 0, 0
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns) if is_file else (0, 0, 0)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the path's place once it is whole. Many may write one path at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
