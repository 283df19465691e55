"""Indexes for all machines, in a folder or a bucket.

An index is named by the hash of its bytes, and a record names a pipeline's indexes. A record is
written last and in one step, so whatever happens to a writer, a reader finds a whole set or none.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Annotated

import msgspec
import pydantic
import xxhash

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import DataLocation, Url
from batchwell_service.data.index import Index, Scan
from batchwell_service.data.scanning import in_parallel, with_progress
from batchwell_service.data.storage import Location, open_store
from batchwell_service.data.storage.disk import replacing

_LAYOUT = "v1"  # raise it when records or parts come to be written in another way
_PART_BYTES, _PARTS_AT_ONCE = 8 << 20, 8
_SECONDS_KEPT = 24 * 3600  # in the cache folder, after its last use


class Blob(msgspec.Struct):
    digest: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    size: Annotated[int, msgspec.Meta(gt=0)]
    content: str  # see `Index.content`


class Record(msgspec.Struct):
    written: str  # a fingerprint of the source, as its pipelines file spells it
    began: Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # when its scan did
    indexes: dict[str, Blob]  # by a fingerprint of the options behind each


class Damaged(OSError):
    """A file of the store is not what was written."""


def store_location(text: str) -> Location:
    """No error repeats the text, which may hold a password."""
    try:
        location: Location = pydantic.TypeAdapter(DataLocation).validate_python(text)
    except pydantic.ValidationError:
        raise InvalidInput(
            "--index-store should be a folder, or begin with s3://, gs:// or https://"
        ) from None
    if isinstance(location, Url):
        is_web = location.root.startswith("http")
        if not is_web and re.search("[@?]", location.root):
            raise InvalidInput(
                "--index-store takes no keys or options in a bucket's URL; give them as for "
                "data in a bucket, such as in AWS_ACCESS_KEY_ID"
            )
        if is_web and re.search(r"://[^/?#]*[/?#].*@", location.root):
            raise InvalidInput(
                "--index-store has an '@' after a '/', '?' or '#'; write them as %40, %2F, %3F "
                "and %23 in a password or a query"
            )
    return location


class IndexStore:
    def __init__(self, location: Location, cache_dir: Path) -> None:
        self.location, self._files = location, open_store(location, is_patient=True)
        self._fetched = cache_dir.expanduser() / "fetched"

    def close(self) -> None:
        self._files.close()

    def record(self, name: str) -> Record | None:
        try:
            return msgspec.json.decode(self._files.read(_record_file(name))[0], type=Record)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, UnicodeError):
            raise Damaged(f"{self._files.where(_record_file(name))} is damaged") from None

    def write_record(self, name: str, record: Record) -> None:
        self._files.write(_record_file(name), msgspec.json.encode(record))

    def upload(self, index: Index) -> Blob:
        memory = index.memory
        blob = Blob(xxhash.xxh3_128_hexdigest(memory), len(memory), index.content)

        def write(start: int) -> None:
            self._files.write(_part_file(blob, start), memory[start : start + _PART_BYTES])

        starts = range(0, blob.size, _PART_BYTES)
        list(with_progress(in_parallel(write, starts, _PARTS_AT_ONCE), len(starts), "Publishing"))
        return blob

    def fetch(self, blob: Blob) -> Index:
        """Into the cache folder, unless it is there."""
        if index := self._held(blob.digest):
            return index

        def read(start: int) -> bytes:
            try:
                return self._files.read(_part_file(blob, start))[0]
            except FileNotFoundError:
                raise Damaged(f"{self._files.where(_part_file(blob, start))} is missing") from None

        self._prune()
        starts, digest = range(0, blob.size, _PART_BYTES), xxhash.xxh3_128()
        with replacing(path := self._path(blob.digest)) as file:
            parts = in_parallel(read, starts, _PARTS_AT_ONCE)
            for part in with_progress(parts, len(starts), "Fetching the index"):
                digest.update(part)
                file.write(part)
            if digest.hexdigest() != blob.digest:
                raise Damaged(f"{self._files.where(_part_file(blob, 0)[:-2])} is damaged")
        return Index(path.open("rb"))

    def keep(self, scan: Scan) -> Index:
        """A fetched index whose local arrays have been made this machine's."""
        if index := self._held(name := scan.whole_fingerprint()):
            return index
        with replacing(path := self._path(name)) as file:
            scan.write(file)
        return Index(path.open("rb"))

    def _path(self, name: str) -> Path:
        return self._fetched / f"{name}.index"

    def _held(self, name: str) -> Index | None:
        with contextlib.suppress(OSError):
            os.utime(self._path(name))
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return Index(self._path(name).open("rb"))
        return None

    def _prune(self) -> None:
        """An open index outlives its file, and a kept version has a link of its own."""
        for path in self._fetched.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _SECONDS_KEPT:
                    path.unlink()


def _record_file(name: str) -> str:
    return f"{_LAYOUT}/pipelines/{name}.json"


def _part_file(blob: Blob, start: int) -> str:
    return f"{_LAYOUT}/indexes/{blob.digest}/{start // _PART_BYTES}"
