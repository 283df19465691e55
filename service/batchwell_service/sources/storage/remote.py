"""Files in S3, in Google Cloud Storage or on a web server."""

import collections
import contextlib
import fnmatch
import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import xxhash
from obstore.exceptions import (
    BaseError,
    NotFoundError,
    NotSupportedError,
    PermissionDeniedError,
    UnauthenticatedError,
)

from batchwell._errors import InvalidInput
from batchwell_service.options import Url
from batchwell_service.sources.scanning import with_progress
from batchwell_service.sources.storage.base import Entry, Files, Store, is_junk
from batchwell_service.sources.storage.clients import connect

_BLOCK_BYTES = 4 << 20


class _NoRanges(InvalidInput):
    pass


class RemoteStore(Store):
    is_remote = True

    def __init__(self, root: Url) -> None:
        self._shown = str(root).rstrip("/")
        self.can_list = not root.root.startswith("http")
        self._has_ranges = True
        with self._translated(""):
            self._client, self._prefix = connect(root.root)

    def where(self, name: str = "") -> str:
        return f"{self._shown}/{name}" if name else self._shown

    def walk(self) -> Iterator[tuple[str, Files]]:
        folders: dict[str, Files] = collections.defaultdict(Files)
        for name, entry in with_progress(self._list(""), None, "Listing"):
            folder, slash, base = name.rpartition("/")
            folders[folder + slash].add(base, entry)
        while folders:
            yield folders.popitem()

    def glob(self, pattern: str) -> list[str]:
        fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        names = (name for name, _ in self._list(fixed))
        return sorted(name for name in names if _matches(name.split("/"), pattern.split("/")))

    def _list(self, folder: str) -> Iterator[tuple[str, Entry]]:
        with self._translated(folder):
            for page in self._client.list(self._prefix + folder or None, chunk_size=1000):
                for found in page:
                    name = found["path"][len(self._prefix) :]
                    if name and not any(map(is_junk, name.split("/"))):
                        yield name, _entry(found)

    def stat(self, name: str) -> Entry | None:
        try:
            with self._translated(name):
                return _entry(self._client.head(self._prefix + name))
        except FileNotFoundError:
            return None

    def read(self, name: str, start: int = 0, length: int | None = None) -> tuple[bytes, Entry]:
        if length is not None and (self._has_ranges or start):
            try:
                return self._read_range(name, start, length)
            except _NoRanges:
                if start:
                    raise
                self._has_ranges = False  # a file's beginning can be had all the same
        data, entry = self._get(name, {})
        return data[:length], entry

    def open(self, name: str, size: int) -> BinaryIO:
        return io.BufferedReader(_RemoteFile(self, name, size), _BLOCK_BYTES)

    def _read_range(self, name: str, start: int, length: int) -> tuple[bytes, Entry]:
        try:
            return self._get(name, {"range": (start, start + length)})
        except OSError as error:
            # The range begins past the end: no outage, but a file that has shrunk.
            if "416" in str(error) and (entry := self.stat(name)) and entry.size <= start:
                return b"", entry
            raise

    def _get(self, name: str, options: Any) -> tuple[bytes, Entry]:
        with self._translated(name):
            answer = self._client.get(self._prefix + name, options=options)
            entry = _entry(answer.meta)
            return bytes(answer.bytes()), entry

    @contextlib.contextmanager
    def _translated(self, name: str) -> Iterator[None]:
        try:
            yield
        except InvalidInput:
            raise
        except (NotFoundError, FileNotFoundError):
            raise FileNotFoundError(f"{self.where(name)} does not exist") from None
        except (PermissionDeniedError, UnauthenticatedError):
            raise PermissionError(
                f"access to {self.where(name)} is denied; check the credentials"
            ) from None
        except NotSupportedError:
            raise _NoRanges(
                f"the server of {self.where(name)} does not serve byte ranges; use one that does"
            ) from None
        except (BaseError, OSError, ValueError) as error:
            # The client's message goes on with a dump, and may quote a signed URL.
            reason = " ".join(re.split(r"\n\nDebug|: <", str(error))[0].split())
            if re.search(r"\b40[13] [A-Z]|token request|redirect", reason):
                reason += "; check the credentials and the region"
            reason = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", reason)
            raise OSError(f"cannot read {self.where(name)}: {reason:.400}") from None


def _entry(found: Any) -> Entry:
    version = (found["e_tag"] or "").removeprefix("W/").strip('"')
    version = version or found["last_modified"].isoformat(timespec="seconds")
    return Entry(found["size"], xxhash.xxh3_64_intdigest(version.encode()) >> 1)


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As on a disk: * stays within one folder, and ** stands for any number of them."""
    if not parts or not pattern:
        return parts == pattern
    if pattern[0] == "**":
        return any(_matches(parts[n:], pattern[1:]) for n in range(len(parts) + 1))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


class _RemoteFile(io.RawIOBase):
    def __init__(self, store: RemoteStore, name: str, size: int) -> None:
        self._store, self._name, self._size, self._at = store, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if (length := min(len(buffer), self._size - self._at)) <= 0:
            return 0
        data, _ = self._store._read_range(self._name, self._at, length)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
