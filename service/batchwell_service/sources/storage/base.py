"""What every store offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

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


class Store(ABC):
    """The files below one root. An absent file raises FileNotFoundError, an outage OSError."""

    is_remote = False

    @abstractmethod
    def where(self, name: str = "") -> str:
        """The path or URL, for a message."""

    @abstractmethod
    def walk(self) -> Iterator[tuple[str, dict[str, Entry]]]:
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
