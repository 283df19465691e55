"""What every store offers."""

from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from batchwell_service.base.options import Url
from batchwell_service.data.index import TextPacker, Texts

MAX_FILE_BYTES = 1 << 30
MISSING = -1  # the size of a file that is not there
_JUNK = {
    *("__MACOSX", "__pycache__", "@eaDir", "lost+found"),
    *("$RECYCLE.BIN", "$Recycle.Bin", "#recycle", "System Volume Information"),
}


def is_junk(part: str) -> bool:
    """Whether a file or folder of this name was left by an operating system or a tool."""
    return part.startswith(".") or part in _JUNK


class Entry(NamedTuple):
    size: int
    stamp: int  # changes when the file does: its modification time, or a hash of its ETag


class Files:
    """One folder's files, in flat arrays: a million objects would not fit."""

    def __init__(self) -> None:
        self._names, self.sizes, self.stamps = TextPacker(), array("q"), array("q")

    def add(self, name: str, entry: Entry) -> None:
        self._names.add(name)
        self.sizes.append(entry.size)
        self.stamps.append(entry.stamp)

    def names(self) -> Texts:
        """Once all are added."""
        return self._names.texts()


class Store(AbstractContextManager["Store"]):
    """The files below one root. An absent file raises FileNotFoundError, an outage OSError."""

    root: Path | Url
    is_remote = False
    can_list = True  # whether `walk`, `children` and `glob` work

    def close(self) -> None:
        """Ends the reads that wait to try again."""

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def where(self, name: str = "") -> str:
        """The path or URL, for a message."""

    @abstractmethod
    def walk(self) -> Iterator[tuple[str, Files]]:
        """Each folder but junk, as "" or "a/b/", with its files, in no set order."""

    def names(self, top: str = "") -> Iterator[tuple[str, Sequence[str]]]:
        """As `walk`, from a folder down, for one who needs no sizes or stamps."""
        return ((it, list(files.names())) for it, files in self.walk() if it.startswith(top))

    def entries(self) -> Iterator[tuple[str, Entry]]:
        """As `walk`, a file at a time."""
        for folder, files in self.walk():
            for name, size, stamp in zip(files.names(), files.sizes, files.stamps, strict=True):
                yield folder + name, Entry(size, stamp)

    @abstractmethod
    def children(self, folder: str = "") -> tuple[list[str], list[str]]:
        """The sorted names of the folders, and of the files, right inside "" or "a/b/"."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]:
        """The files that match, but junk, in order."""

    @abstractmethod
    def stat(self, name: str) -> Entry | None: ...

    def version(self, name: str) -> bytes:
        """Changes whenever the file does."""
        return repr(self.stat(name)).encode()

    def stat_all(self, names: Iterable[str]) -> Iterator[int]:
        """Each file's size and then its stamp; MISSING and 0 for one that is not there."""
        for name in names:
            yield from self.stat(name) or (MISSING, 0)

    @abstractmethod
    def read(self, name: str, start: int = 0, length: int | None = None) -> tuple[bytes, Entry]:
        """The whole file or a part, and the state of the file that the bytes came from."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """For the index store, never for data. A reader sees the old file or the new, whole."""

    @abstractmethod
    def open(self, name: str, size: int, reads_ahead: bool = True) -> BinaryIO:
        """Reading ahead suits a reader that goes from front to back, with skips."""
