"""The `lmdb` source."""

import collections
import re
import struct
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import DataPath
from batchwell_service.base.text import Encoding, read_text
from batchwell_service.data.imaging.header import UNKNOWN
from batchwell_service.data.index import LOCAL, Index, Scan, Texts, pack_texts
from batchwell_service.data.index_cache import current_journal
from batchwell_service.data.journal import key_of
from batchwell_service.data.scanning import in_parallel_if_slow, with_progress
from batchwell_service.data.storage import MISSING, Entry, open_store
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.files import refuse_unless_as_scanned
from batchwell_service.sources.formats import has_image_suffix, without_image_suffix
from batchwell_service.sources.heads import heads_checksum, read_head
from batchwell_service.sources.image_set import ImageSet, ImageSetOptions
from batchwell_service.sources.lmdb.database import Database, open_database
from batchwell_service.sources.survey import Ground, one_file

_STAMP = f"{LOCAL}stamp"
_META_INFO = "meta_info.txt"
_FOUND = struct.Struct("<qiiI")  # a value's length, and the result of `read_head`
_SHAPE_AND_LEVEL = re.compile(r"\s+\(\s*[\d.]+([,;\s]+[\d.]+){1,2}\s*\)(\s*-?[\d.]+)?[,;]*$")


class LmdbOptions(ImageSetOptions):
    path: DataPath
    encoding: Encoding = "utf-8"


class LmdbSource(ImageSet):
    options_type = LmdbOptions
    index_version = 4

    @classmethod
    def scan(cls, options: LmdbOptions, previous: Index | None) -> Scan:
        file = _data_file(options.path)
        store = open_store(file.parent)
        if not (entry := store.stat(file.name)):
            raise InvalidInput(f"{file} does not exist; correct the option 'path'")
        meta = store.stat(_META_INFO) if file.name == "data.mdb" else None
        stamp = np.array([entry, meta or (MISSING, 0)], np.int64)
        if previous and np.array_equal(previous[_STAMP], stamp):
            return previous
        listed = _names_in(file.with_name(_META_INFO), options.encoding) if meta else None
        try:
            # The library pages in a whole value even for its header, so this reads all through.
            scan = _scan(open_database(file, entry, readahead=True), listed, file)
        except BadSample as error:
            raise InvalidInput(f"{file}: {error}; copy it again") from None
        scan.arrays[_STAMP] = stamp
        return scan

    @classmethod
    def checksum_parts(cls, options: LmdbOptions, found: Scan) -> Parts:
        keys, entry = Texts(found.arrays, "keys"), Entry(*found[_STAMP][0].tolist())
        file = _data_file(options.path)
        database, version = open_database(file, entry), open_store(file.parent).version(file.name)

        def read(item: int, start: int, length: int) -> bytes:
            with database.value(keys[item].encode("utf-8", "surrogateescape")) as value:
                return bytes((value or b"")[start : start + length])

        return Parts(found["lengths"], read, lambda item: (version, keys[item]))

    @classmethod
    def survey_grounds(cls, options: LmdbOptions) -> list[Ground]:
        return [one_file(_data_file(options.path).with_name(_META_INFO))]

    def __init__(self, options: LmdbOptions, index: Index) -> None:
        super().__init__(options, index)
        self._keys, self._file = Texts(index.arrays, "keys"), _data_file(options.path)
        self._store, self._entry = open_store(self._file.parent), Entry(*index[_STAMP][0].tolist())
        self._database: Database | None = None

    def name(self, item: int) -> str:
        return self._keys[item]

    def picture_names(self) -> Texts:
        return self._keys

    def fields(self, item: int) -> dict[str, Any]:
        return {"path": self._keys[item]}

    def read(self, item: int) -> bytes:
        return self.item_reader.logged("values", int(item), lambda: self._read(item))

    def item_version(self, item: int, is_cached: bool) -> bytes:
        return self.item_reader.watched(lambda: self._store.version(self._file.name))

    def _read(self, item: int) -> bytes:
        refuse_unless_as_scanned(self._store, self._file.name, self._entry)
        self._database = self._database or open_database(self._file, self._entry)
        with self._database.value(self._keys[item].encode("utf-8", "surrogateescape")) as value:
            if value is None:
                raise BadSample(f"{_META_INFO} lists it, but the LMDB has no such key")
            return bytes(value)


def _data_file(path: Path) -> Path:
    return path / "data.mdb" if path.is_dir() else path


def _names_in(path: Path, encoding: str) -> list[str]:
    """Its sizes are not trusted: published sets have wrong ones."""
    lines = (line.strip() for line in re.split("[\r\n]", read_text(path, encoding)))
    if not (names := [_SHAPE_AND_LEVEL.sub("", line) for line in lines if line]):
        raise InvalidInput(f"{path} lists no images; remove it to use every key")
    return names


def _look_up(database: Database, name: str | bytes) -> bytes:
    """A packed _FOUND, and then the key. A listed name adds a suffix to its key."""
    if isinstance(name, bytes):
        keys = [name]
    else:
        stem = without_image_suffix(name)
        keys = [stem.encode(), name.encode()]
        if not name.isascii():  # macOS spells accents in another form
            keys += [
                unicodedata.normalize(f, n).encode() for f in ("NFC", "NFD") for n in (stem, name)
            ]
    for key in keys:
        with database.value(key) as value:
            if value is not None:
                head = read_head(lambda length: bytes(value[:length]), len(value))
                return _FOUND.pack(len(value), *head) + key
    return _FOUND.pack(MISSING, *UNKNOWN, 0) + keys[0]


def _are_entries(listed: list[str], lengths: Array) -> Array:
    """Where every key is listed with an image's suffix, a line with neither is a title or note."""
    has_suffix = np.array([has_image_suffix(name) for name in listed])
    return has_suffix if has_suffix[lengths != MISSING].all() else np.ones(len(listed), bool)


def _note_listing(database: Database, keys: list[str]) -> list[str]:
    """Where the keys that meta_info.txt names are not the LMDB's, once each."""
    counts, notices = collections.Counter(keys), []
    if repeated := sum(count > 1 for count in counts.values()):
        ((key, times),) = counts.most_common(1)
        notices.append(
            f"{_META_INFO} lists {repeated} keys more than once, such as {key!r} ({times} times), "
            "and each line is a row; remove the further lines unless that is meant"
        )
    if unlisted := database.count() - len(counts):
        stored = (key.decode("utf-8", "surrogateescape") for key in database.all_keys())
        key = next(key for key in stored if key not in counts)
        notices.append(f"{unlisted} keys, such as {key!r}, are not in {_META_INFO}: left out")
    return notices


def _scan(database: Database, listed: list[str] | None, file: Path) -> Scan:
    names: list[Any] = listed or list(database.all_keys())
    journal = current_journal()

    def look_up(name: str | bytes) -> bytes:
        return journal.recall(key_of(*database.entry, name), lambda: _look_up(database, name))

    results = in_parallel_if_slow(look_up, names)
    keys, lengths = [], np.zeros(len(names), np.int64)
    sizes, heads = np.zeros((len(names), 2), np.int32), np.zeros(len(names), np.uint32)
    for n, found in enumerate(with_progress(results, len(names), "Reading image headers")):
        lengths[n], sizes[n, 0], sizes[n, 1], heads[n] = _FOUND.unpack_from(found)
        keys.append(found[_FOUND.size :].decode("utf-8", "surrogateescape"))
    is_image, notices = sizes.all(axis=1), []
    if listed and (lengths == MISSING).all():
        raise InvalidInput(
            f"{file} has none of the keys in {_META_INFO}, such as {keys[0]!r}; correct that "
            "file, or remove it to use every key"
        )
    if not is_image.any():
        found_keys = f"such as that of {keys[0]!r}" if keys else "since it is empty"
        raise InvalidInput(
            f"{file} has no value that is an image file, {found_keys}; store each image as a "
            "PNG or JPEG file, not as a pickle or an array"
        )
    is_row = _are_entries(listed, lengths) if listed else is_image
    if len(unknown := np.flatnonzero((lengths == MISSING) & is_row)):
        notices.append(
            f"{len(unknown)} lines of {_META_INFO}, such as {names[unknown[0]]!r}, name no key of "
            "the LMDB, so they are bad samples; correct or remove them"
        )
    if listed:
        notices += _note_listing(database, [keys[n] for n in np.flatnonzero(lengths != MISSING)])
    if not is_row.all():  # tools keep counts and key lists among the images
        other = keys[int(is_row.argmin())]
        what = f"lines of {_META_INFO}" if listed else "keys"
        notices.append(f"{(~is_row).sum()} {what}, such as {other!r}, hold no image: left out")
        keys = [keys[number] for number in np.flatnonzero(is_row)]
        lengths, sizes, heads = lengths[is_row], sizes[is_row], heads[is_row]
    arrays: dict[str, Array] = {"sizes": sizes, "heads": heads, "lengths": lengths}
    arrays |= pack_texts("keys", keys)
    return Scan(fingerprint(keys, lengths), arrays, {"notices": notices}, heads_checksum(heads))
