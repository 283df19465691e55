"""Builds the `folder` source's index, reading only the files that the last one doesn't cover."""

import collections
import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import Url
from batchwell_service.data.index import LOCAL, Index, Scan, TextPacker, Texts
from batchwell_service.data.journal import Journal, current_journal
from batchwell_service.data.scanning import in_parallel, in_parallel_if_slow, with_progress
from batchwell_service.data.storage import Entry, Files, Store, open_store
from batchwell_service.data.storage.ahead import CONCURRENT_READS
from batchwell_service.data.storage.base import MISSING
from batchwell_service.sources.annotations import (
    METADATA,
    RecordPacker,
    decode_caption,
    describe_fields,
    has_text,
    note_annotations,
)
from batchwell_service.sources.files import pack_files, require_folder
from batchwell_service.sources.folder.listing import Listing, list_folder
from batchwell_service.sources.folder.metadata import Metadata, records_in
from batchwell_service.sources.folder.options import FolderOptions
from batchwell_service.sources.heads import HEAD, heads_checksum, read_head

_KEYS, _STAMP = f"{LOCAL}keys", f"{LOCAL}stamp"


class _Job(NamedTuple):
    key: int
    name: str
    size: int
    caption_name: str


def scan_folders(options: FolderOptions, previous: Index | None) -> Scan | Index:
    with contextlib.ExitStack() as stack:
        opened = (open_store(folder.path, is_patient=True) for folder in options.path)
        stores = [stack.enter_context(contextlib.closing(store)) for store in opened]
        return _scan(stores, options, previous)


def _scan(stores: list[Store], options: FolderOptions, previous: Index | None) -> Scan | Index:
    listings = [
        _list(folder.path, store, options)
        for folder, store in zip(options.path, stores, strict=True)
    ]
    # Two folders may hold files of one name, size and time.
    keys = [each.joined("keys") + np.uint64(number) for number, each in enumerate(listings)]
    classes, labels, notices = _label(listings)
    notices += [notice for listing in listings for notice in listing.notices]
    state = fingerprint(*keys, [each.metadata for each in listings], classes, notices)
    stamp = np.frombuffer(state.encode(), np.uint8)
    if previous and np.array_equal(previous[_STAMP], stamp):
        return previous

    arrays = {"labels": labels, _STAMP: stamp, _KEYS: np.concatenate(keys)}
    records, packer = TextPacker(), RecordPacker(options)
    for number, (store, listing) in enumerate(zip(stores, listings, strict=True)):
        metadata = Metadata(store, listing.metadata, options.encoding, packer)
        notices += metadata.assign(_names(listing), records)
        del metadata
        stats = listing.joined("sizes"), listing.joined("stamps")
        arrays |= pack_files(f"folder{number}", _names(listing), *stats)
    arrays |= records.arrays("records")
    arrays |= _read_all(stores, listings, arrays[_KEYS], previous, options.encoding)

    fields = describe_fields(packer.keys, bool(has_text(arrays, "captions").any()), options)
    has_metadata = any(listing.metadata for listing in listings)
    notices += note_annotations(arrays, fields, METADATA if has_metadata else None)
    tables = [f"folder{number}" for number in range(len(listings))]
    identity = fingerprint(
        *(arrays[f"{t}.{part}"] for t in tables for part in ("names.bytes", "names.starts")),
        *(arrays[f"{table}.sizes"] for table in tables),
        labels,
        *(arrays[f"{t}.{part}"] for t in ("captions", "records") for part in ("bytes", "starts")),
    )
    checksums = heads_checksum(arrays["heads"])
    facts = {"classes": classes, "fields": fields, "notices": notices}
    return Scan(identity, arrays, {**facts, "has_text_ids": packer.has_text_ids}, checksums)


def _list(root: Path | Url, store: Store, options: FolderOptions) -> Listing:
    if isinstance(root, Path):
        require_folder(root, "path")
    walk = store.walk() if store.can_list else _walk_by_metadata(store, options.encoding)
    return list_folder(store, walk, options.caption_suffixes)


def _walk_by_metadata(store: Store, encoding: str) -> Iterator[tuple[str, Files]]:
    try:
        content, _ = store.read(METADATA)
    except FileNotFoundError:
        raise InvalidInput(
            f"{store.where(METADATA)} does not exist, and a web server cannot be listed; name "
            "the images in that file, or use tar shards"
        ) from None
    named = (name for name, _, _ in records_in(io.BytesIO(content), store, METADATA, encoding))
    names = [name for name in named if not name.startswith(("../", "/"))]
    found: dict[str, Files] = collections.defaultdict(Files)
    # By its content, since a server may send neither an ETag nor a time.
    found[""].add(METADATA, Entry(len(content), xxhash.xxh3_64_intdigest(content) >> 1))
    stats = in_parallel(store.stat, names, CONCURRENT_READS)
    for name, stat in zip(names, with_progress(stats, len(names), "Listing"), strict=True):
        folder, slash, base = name.rpartition("/")
        found[folder + slash].add(base, stat or Entry(MISSING, 0))
    yield from found.items()


def _names(listing: Listing) -> Iterator[str]:
    for directory in listing.directories:
        for name in directory.names:
            yield directory.path + name


def _label(listings: list[Listing]) -> tuple[list[str], Array, list[str]]:
    directories = [directory for listing in listings for directory in listing.directories]
    counts = [len(directory.keys) for directory in directories]
    used = {each.class_name for each in directories if len(each.keys)} - {""}
    # An empty class keeps its number, so that two splits of one set agree.
    classes = sorted({each.class_name for each in directories} - {""}) if used else []
    numbers = {name: number for number, name in enumerate(classes)}
    outside = -1 if classes else 0
    labels = np.repeat([numbers.get(each.class_name, outside) for each in directories], counts)
    notices = []
    if empty := [name for name in classes if name not in used]:
        notices.append(f"{len(empty)} class folders, such as {empty[0]!r}, hold no images")
    if loose := int((labels < 0).sum()):
        notices.append(f"{loose} images lie outside the class folders; their label is -1")
    return classes, labels.astype(np.int32), notices


def _read_all(
    stores: list[Store], listings: list[Listing], keys: Array, previous: Index | None, encoding: str
) -> dict[str, Array]:
    """Every image's size, the hash of its head and the text of its caption file."""
    sizes, heads = np.zeros((len(keys), 2), np.int32), np.zeros(len(keys), np.uint32)
    captions = TextPacker()
    before = _places(keys, previous[_KEYS]) if previous else np.full(len(keys), -1)
    old_captions = Texts(previous.arrays, "captions") if previous else None
    if previous:
        sizes[before >= 0] = previous["sizes"][before[before >= 0]]
        heads[before >= 0] = previous["heads"][before[before >= 0]]
    start = 0
    for store, listing in zip(stores, listings, strict=True):
        is_new = before[start : start + len(listing)] < 0
        read = functools.partial(_read, current_journal(), store, encoding)
        jobs = _jobs(listing, keys[start:], is_new)
        if store.is_remote:
            results = in_parallel(read, jobs, CONCURRENT_READS)
        else:
            results = in_parallel_if_slow(read, jobs)
        results = with_progress(results, int(is_new.sum()), "Reading image headers")
        for item in range(start, start + len(listing)):
            if old_captions is not None and before[item] >= 0:
                captions.add(old_captions[before[item]])
            else:
                height, width, heads[item] = HEAD.unpack_from(result := next(results))
                sizes[item] = height, width
                captions.add(result[HEAD.size :])
        next(results, None)  # takes the bar away
        start += len(listing)
    return {"sizes": sizes, "heads": heads} | captions.arrays("captions")


def _places(keys: Array, old_keys: Array) -> Array:
    """Where each key is among the old ones, or -1."""
    known, first = np.unique(old_keys, return_index=True)
    at = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return np.where(known[at] == keys, first[at], -1)


def _jobs(listing: Listing, keys: Array, is_new: Array) -> Iterator[_Job]:
    start = 0
    for each in listing.directories:
        for number in map(int, np.flatnonzero(is_new[start : start + len(each.keys)])):
            caption = each.caption_names[number]
            name, size = each.path + each.names[number], int(each.sizes[number])
            yield _Job(int(keys[start + number]), name, size, caption and each.path + caption)
        start += len(each.keys)


def _read(journal: Journal, store: Store, encoding: str, job: _Job) -> bytes:
    """A packed HEAD, and then the caption."""

    def beginning(length: int) -> bytes:
        data, _ = store.read(job.name, 0, length)
        if len(data) < length and store.is_remote:  # or the index would keep it as a bad sample
            raise OSError(f"{store.where(job.name)} was cut short during the scan; start again")
        return data

    def work() -> bytes:
        head, caption = read_head(beginning, job.size), ""
        if job.caption_name:
            data, _ = store.read(job.caption_name)
            caption = decode_caption(data, store.where(job.caption_name), encoding)
        return HEAD.pack(*head) + caption.encode("utf-8", "surrogateescape")

    return journal.recall(job.key, work)
