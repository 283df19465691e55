"""Files in S3, in Google Cloud Storage or on a web server."""

import collections
import fnmatch
import io
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from urllib3 import BaseHTTPResponse as Response

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Url
from batchwell_service.data.imaging.header import IMAGE_SUFFIXES
from batchwell_service.data.scanning import with_progress
from batchwell_service.data.storage.base import MAX_FILE_BYTES, Entry, Files, Store, is_junk
from batchwell_service.data.storage.connection import Connection, Refused, Result
from batchwell_service.data.storage.endpoint import Endpoint
from batchwell_service.data.storage.objects import read_page, size_in, stamp_in

log = logging.getLogger("batchwell")
_BLOCK_BYTES = 4 << 20
_NO_PATH = re.compile(r"^/|//|[\0-\x1f\x7f]")  # keys that stand for no file in a folder


class RemoteStore(Store):
    is_remote = True

    def __init__(self, root: Url, is_patient: bool) -> None:
        self.root, self._shown = root, str(root).rstrip("/")
        self.can_list = not root.root.startswith("http")
        try:
            endpoint, self._prefix = _locate(root.root)
        except InvalidInput:
            raise
        except ValueError:
            raise InvalidInput(f"{root} is no valid address; correct the option 'path'") from None
        self._connection = Connection(endpoint, is_patient)

    def close(self) -> None:
        self._connection.close()

    def where(self, name: str = "") -> str:
        return f"{self._shown}/{name}" if name else self._shown

    def walk(self) -> Iterator[tuple[str, Files]]:
        folders: dict[str, Files] = collections.defaultdict(Files)
        for name, entry in with_progress(self._list(""), None, "Listing"):
            folder, slash, base = name.rpartition("/")
            files = folders[folder + slash]
            if base:
                files.add(base, entry)
        while folders:
            yield folders.popitem()

    def children(self, folder: str = "") -> tuple[list[str], list[str]]:
        names = sorted({name[len(folder) :] for name, _ in self._list(folder, delimiter="/")})
        return [n[:-1] for n in names if n.endswith("/")], [n for n in names if n and n[-1] != "/"]

    def glob(self, pattern: str) -> list[str]:
        folder, slash, _ = re.split(r"[*?\[]", pattern)[0].rpartition("/")
        names = (name for name, _ in self._list(folder + slash) if not name.endswith("/"))
        return sorted(name for name in names if _matches(name.split("/"), pattern.split("/")))

    def _list(self, folder: str, **query: str) -> Iterator[tuple[str, Entry]]:
        """A name that ends with a slash is a folder: a console's marker, or where junk lies."""
        query |= {"list-type": "2", "encoding-type": "url", "prefix": self._prefix + folder}
        lost, example, where = 0, "", self.where(folder)
        while True:
            found, token = self._connection.request("GET", "", read_page, where, query=query)
            for key, entry in found:
                parts = key[len(self._prefix) :].split("/")
                kept = list(itertools.takewhile(lambda part: not is_junk(part), parts))
                if not (name := "/".join(kept if kept == parts else [*kept, ""])):
                    continue
                if not _NO_PATH.search(name):
                    yield name, entry
                elif name.rpartition(".")[2].lower() in (*IMAGE_SUFFIXES, "tar"):
                    lost, example = lost + 1, example or key
            if not token:
                break
            query["continuation-token"] = token
        if lost:
            log.warning(
                "%d images or shards in %s, such as %r, are passed over; to use them, give them "
                "keys without a doubled slash or a control character",
                *(lost, where, example),
            )

    def stat(self, name: str) -> Entry | None:
        try:
            return self._head(name) or self._measure(name)
        except FileNotFoundError:
            return None

    def _head(self, name: str) -> Entry | None:
        """None if it takes a GET to learn the size, or the reason for a refusal."""

        def take(answer: Response) -> Entry | None:
            size = self._size(answer)  # some servers say 0 because this answer has no body
            return Entry(size, stamp_in(answer)) if size else None

        try:
            return self._request("HEAD", name, take)
        except Refused:
            return None

    def _measure(self, name: str) -> Entry:
        def take(answer: Response) -> Entry | None:
            if (size := self._size(answer)) is None:
                if answer.status == 206:
                    return None
                size = sum(map(len, answer.stream(_BLOCK_BYTES, not self.can_list)))
            return Entry(size, stamp_in(answer))

        try:
            entry = self._request("GET", name, take, {"Range": "bytes=0-0"})
        except Refused as refusal:
            if refusal.status != 416:  # which says that the file is empty
                raise
            entry = None
        return entry or self._request("GET", name, take) or Entry(0, 0)

    def read(self, name: str, start: int = 0, length: int | None = None) -> tuple[bytes, Entry]:
        return self._read(name, start, length, needs_ranges=start > 0)

    def _read(
        self, name: str, start: int, length: int | None, needs_ranges: bool
    ) -> tuple[bytes, Entry]:
        def take(answer: Response) -> tuple[bytes, Entry | None]:
            size, is_part = self._size(answer), answer.status == 206
            if is_part and not answer.headers.get("Content-Range", "").startswith(
                f"bytes {start}-"
            ):
                raise self._lacks_ranges(name)
            if needs_ranges and not is_part:
                raise self._lacks_ranges(name)
            data = self._body(answer)
            if size is None and not is_part:
                size = len(data)
            if size is None:
                return data, None
            if is_part and length and len(data) < min(length, size - start):
                raise ConnectionError("the answer was cut short")
            return data, Entry(size, stamp_in(answer))

        headers = {"Range": f"bytes={start}-{start + length - 1}"} if length else None
        try:
            data, entry = self._request("GET", name, take, headers)
        except Refused as refusal:
            if refusal.status != 416:  # no outage, but a file that has shrunk
                raise
            data, entry = b"", None
        return data[:length], entry or self._head(name) or self._measure(name)

    def write(self, name: str, data: bytes) -> None:
        if not self.can_list:
            raise PermissionError(f"{self._shown} is a web server, which can only be read")
        key, where = self._prefix + name, self.where(name)
        self._connection.request("PUT", key, lambda answer: None, where, body=data)

    def open(self, name: str, size: int, reads_ahead: bool = True) -> BinaryIO:
        return io.BufferedReader(_RemoteFile(self, name, size), _BLOCK_BYTES if reads_ahead else 1)

    def _request(
        self,
        method: str,
        name: str,
        take: Callable[[Response], Result],
        headers: dict[str, str] | None = None,
    ) -> Result:
        key, where = self._prefix + name, self.where(name)
        try:
            return self._connection.request(method, key, take, where, headers)
        except Refused as refusal:
            if refusal.status in (404, 410):
                raise FileNotFoundError(f"{where} does not exist") from None
            raise

    def _size(self, answer: Response) -> int | None:
        """A web server that compresses its answers gives their size, not the file's."""
        is_packed = answer.headers.get("Content-Encoding", "identity") != "identity"
        return None if is_packed and not self.can_list else size_in(answer)

    def _body(self, answer: Response) -> bytes:
        size = answer.length_remaining if self._size(answer) is not None else None
        if size is not None and size <= MAX_FILE_BYTES:
            return answer.read(decode_content=False)
        data = bytearray()
        for block in answer.stream(_BLOCK_BYTES, not self.can_list):
            data += block
            if max(len(data), size or 0) > MAX_FILE_BYTES:
                raise OSError("the answer is over the limit of 1 GiB")
        return bytes(data)

    def _lacks_ranges(self, name: str) -> InvalidInput:
        return InvalidInput(
            f"the server of {self.where(name)} does not serve byte ranges; use one that does"
        )


def _locate(url: str) -> tuple[Endpoint, str]:
    """The endpoint, and what comes before each name that it is asked for. Sends nothing."""
    scheme, _, rest = url.partition("://")
    if scheme in ("http", "https"):
        return Endpoint(url), ""
    bucket, _, folder = rest.partition("/")
    if not bucket:
        raise InvalidInput(f"{url} names no bucket; correct the option 'path'")
    prefix = "".join(f"{part}/" for part in folder.split("/") if part)
    if scheme == "gs":  # each library takes a while to import
        from batchwell_service.data.storage.gcs import GoogleEndpoint

        return GoogleEndpoint(bucket), prefix
    from batchwell_service.data.storage.aws import AwsEndpoint

    return AwsEndpoint(bucket), prefix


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
        data, _ = self._store._read(self._name, self._at, length, needs_ranges=True)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
