"""What every store offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

MISSING = -1  # the size of a file that is not there
_JUNK = {
    *("__MACOSX", "__pycache__", "@eaDir", "lost+found"),
    *("$RECYCLE.BIN", "System Volume Information"),
}


def is_junk(part: str) -> bool:
    """Whether a file or folder of this name was left by an operating system or a tool."""
    return part.startswith(".") or part in _JUNK


class Entry(NamedTuple):
    size: int
    stamp: int  # changes when the file does: its modification time, or a hash of its ETag


class Files(Mapping[str, Entry]):
    """One folder's files by name. Each is one int, a third of the size of an Entry."""

    def __init__(self) -> None:
        self._packed: dict[str, int] = {}

    def add(self, name: str, entry: Entry) -> None:
        self._packed[name] = entry.stamp << 48 | entry.size - MISSING

    def __getitem__(self, name: str) -> Entry:
        stamp, size = divmod(self._packed[name], 1 << 48)
        return Entry(size + MISSING, stamp)

    def __contains__(self, name: object) -> bool:
        return name in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)


class Store(ABC):
    """The files below one root. An absent file raises FileNotFoundError, an outage OSError."""

    is_remote = False
    can_list = True  # whether `walk` and `glob` work

    @abstractmethod
    def where(self, name: str = "") -> str:
        """The path or URL, for a message."""

    @abstractmethod
    def walk(self) -> Iterator[tuple[str, Files]]:
        """Each folder but junk, as "" or "a/b/", with its files, in no set order."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]:
        """The files that match, but junk, in order."""

    @abstractmethod
    def stat(self, name: str) -> Entry | None: ...

    @abstractmethod
    def read(self, name: str, start: int = 0, length: int | None = None) -> tuple[bytes, Entry]:
        """The whole file or a part, and the state of the file that the bytes came from."""

    @abstractmethod
    def open(self, name: str, size: int) -> BinaryIO:
        """For reading from front to back, with skips."""
