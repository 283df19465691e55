"""Builds the `folder` source's index, reading only the files that the last one doesn't cover."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.index import LOCAL, Index, Scan, TextPacker, Texts, pack_texts
from batchwell_service.data.index_cache import current_journal
from batchwell_service.data.scan_processes import Job, Work, for_each_file
from batchwell_service.data.scanning import with_progress
from batchwell_service.data.storage import Entry, Files, Location, Store, open_store
from batchwell_service.sources.annotations import (
    METADATA,
    RecordPacker,
    decode_caption,
    describe_fields,
    has_text,
    label_by_records,
    note_annotations,
)
from batchwell_service.sources.companions import note_companions
from batchwell_service.sources.files import pack_files, require_folder, states_of
from batchwell_service.sources.folder import classes
from batchwell_service.sources.folder.listing import Listing, list_folder
from batchwell_service.sources.folder.metadata import Metadata, MetadataFile, find_metadata
from batchwell_service.sources.folder.options import FolderOptions
from batchwell_service.sources.folder.surroundings import Surroundings
from batchwell_service.sources.heads import (
    HEAD,
    KEYS,
    earlier_heads,
    heads_checksum,
    read_file_head,
)
from batchwell_service.sources.labels import unlabelled
from batchwell_service.sources.tabular.file import TableFile

LOOKALIKES = f"{LOCAL}lookalikes"


def scan_folders(options: FolderOptions, previous: Index | None) -> Scan:
    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(open_store(root, is_patient=True)) for root in options.roots]
        around = [Surroundings(root, options, stack) for root in options.roots]
        for each in around if options.split else ():
            each.require_split()
        listings = [_list(*pair, options) for pair in zip(options.roots, stores, strict=True)]
        for each in around:
            each.look()
        state = fingerprint(
            *(listing.joined("keys") for listing in listings),
            [
                [each.metadata, each.notices, each.lookalikes, vars(each.left_out)]
                for each in listings
            ],
            [sorted({directory.top for directory in each.directories}) for each in listings],
            [each.state() for each in around],
        )
        if previous and previous.stamp == state:
            return previous
        return _scan(stores, listings, around, options, previous).stamped(state)


def _scan(
    stores: list[Store],
    listings: list[Listing],
    around: list[Surroundings],
    options: FolderOptions,
    previous: Index | None,
) -> Scan:
    arrays: dict[str, Array] = {}
    records, packer, holder = TextPacker(), RecordPacker(options), None
    notices = [notice for listing in listings for notice in listing.notices]
    shared: list[MetadataFile] = []  # they lie above the folders, and may list other splits too
    for number, (store, listing) in enumerate(zip(stores, listings, strict=True)):
        metadata = _metadata(store, listing, around[number], options, packer)
        notices += note_companions(listing.left_out.count, listing.left_out.first)
        notices += metadata.assign(listing.names(), records)
        holder = holder or metadata.title
        shared += [file for file in metadata.files if file.prefix]
        del metadata
        arrays |= pack_files(f"folder{number}", listing.names(), listing.joined("states"))
    arrays |= records.arrays("records")
    # Two folders may hold files of one name, size and time.
    keys = [each.joined("keys") + np.uint64(number) for number, each in enumerate(listings)]
    arrays[KEYS] = np.concatenate(keys)
    arrays |= _read_all(stores, listings, arrays[KEYS], previous, options.encoding)
    pairs = zip(stores, listings, strict=True)
    arrays |= pack_texts(
        LOOKALIKES, (s.where(name) for s, each in pairs for name in each.lookalikes)
    )
    fields = describe_fields(packer.keys, bool(has_text(arrays, "captions").any()), options)

    def widen(own: set[str]) -> set[str]:
        own = own.union(*(file.class_names(options) for file in shared))
        return own.union(*(each.metadata_classes(own) for each in around))

    labelling, odd = label_by_records(Texts(arrays, "records"), fields, options, widen)
    if not labelling:
        labelling, odd_folders = classes.label_by_folder(listings, around, options)
        odd += odd_folders
    if not labelling:
        theirs = set().union(*(each.labels_of_other_splits() for each in around))
        labelling = unlabelled(len(arrays[KEYS]), theirs, options.classes)
    facts: dict[str, Any] = {"fields": fields, "has_text_ids": packer.has_text_ids}
    if options.layout == "kohya":
        names = [each.name for each in around]
        arrays["repeats"], odd_folders = classes.kohya_repeats(listings, names)
        facts["concepts"], odd = [classes.kohya_parts(name)[1] for name in names], odd + odd_folders
    else:
        facts["likely_kohya"] = "" if options.layout else classes.likely_kohya(listings)
        notices += note_annotations(arrays, fields, holder)
    tables = [f"folder{number}" for number in range(len(listings))]
    identity = fingerprint(
        *(arrays[f"{t}.{part}"] for t in tables for part in ("names.bytes", "names.starts")),
        *(arrays[f"{table}.sizes"] for table in tables),
        classes.by_subfolder(listings),
        *(arrays[f"{t}.{part}"] for t in ("captions", "records") for part in ("bytes", "starts")),
    )
    scan = Scan(
        identity, arrays, facts | {"notices": odd + notices}, heads_checksum(arrays["heads"])
    )
    if labelling:
        labelling.add_to(scan)
    return scan


def _list(root: Location, store: Store, options: FolderOptions) -> Listing:
    if isinstance(root, Path):
        require_folder(root, "path")
    walk = store.walk() if store.can_list else _walk_by_metadata(store, options)
    listing = list_folder(store, walk, options.caption_suffixes)
    if not options.all_images:
        listing.leave_out_companions(spares_top=options.layout == "classes")
    if not options.layout:
        classes.refuse_splits(listing, store.where(), bool(options.split))
    return listing


def _walk_by_metadata(store: Store, options: FolderOptions) -> Iterator[tuple[str, Files]]:
    if not (table := find_metadata(store)):
        raise InvalidInput(
            f"{store.where(METADATA[0])} does not exist, and a web server cannot be listed; name "
            "the images in that file, or use tar shards"
        )
    named = (name for name, _, _ in MetadataFile(table).rows(options))
    names = [name for name in named if not name.startswith(("../", "/"))]
    found: dict[str, Files] = collections.defaultdict(Files)
    # By its content, since a server may send neither an ETag nor a time.
    content, _ = store.read(table.name)
    found[""].add(table.name, Entry(len(content), xxhash.xxh3_64_intdigest(content) >> 1))
    for name, state in zip(names, states_of(store, names).tolist(), strict=True):
        folder, slash, base = name.rpartition("/")
        found[folder + slash].add(base, Entry(*state))
    yield from found.items()


def _metadata(
    store: Store,
    listing: Listing,
    around: Surroundings,
    options: FolderOptions,
    packer: RecordPacker,
) -> Metadata:
    """Also takes the images that only its fields name out of the listing."""
    files = [MetadataFile(TableFile(store, *pair)) for pair in listing.metadata.items()]
    metadata = Metadata(files or [*filter(None, [around.metadata])], options, packer)
    if metadata.mentions_images and not options.all_images:
        listing.leave_out(lambda d: {n for n in d.names if metadata.is_companion(d.path + n)})
    if not len(listing):
        raise InvalidInput(
            f"all images in {store.where()} are named by a field of {metadata.title}, and none has "
            "a row of its own; set 'all_images: true' to serve them"
        )
    return metadata


def _read_all(
    stores: list[Store], listings: list[Listing], keys: Array, previous: Index | None, encoding: str
) -> dict[str, Array]:
    """Every image's size, the hash of its head and the text of its caption file."""
    (before, sizes, heads), captions = earlier_heads(keys, previous), TextPacker()
    old_captions = Texts(previous.arrays, "captions") if previous else None
    start = 0
    for store, listing in zip(stores, listings, strict=True):
        is_new = before[start : start + len(listing)] < 0
        work, count = Work(_read, store, (encoding,), current_journal()), int(is_new.sum())
        results = for_each_file(work, _jobs(listing, keys[start:], is_new), count)
        results = with_progress(results, count, "Reading image headers")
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


def _jobs(listing: Listing, keys: Array, is_new: Array) -> Iterator[Job]:
    start = 0
    for each in listing.directories:
        end, path = start + len(each), each.path
        columns = keys[start:end].data, each.names, each.states[:, 0].data, each.caption_names
        rows = zip(*columns, strict=True)
        for key, name, size, caption in itertools.compress(rows, is_new[start:end].data):
            yield key, path + name, size, caption and path + caption
        start = end


def _read(store: Store, encoding: str, name: str, size: int, caption_name: str) -> bytes:
    """A packed HEAD, and then the caption."""
    head, caption = read_file_head(store, name, size), ""
    if caption_name:
        data, _ = store.read(caption_name)
        caption = decode_caption(data, store.where(caption_name), encoding)
    return head + caption.encode("utf-8", "surrogateescape")
