"""Builds the `tar` source's index, reading only the shards that the last one doesn't cover."""

import collections
import io
import itertools
import json
import struct
from typing import Any

import numpy as np
import xxhash

from batchwell.wire.batch import Array
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.index import Index, Scan, Texts
from batchwell_service.data.index_cache import current_journal
from batchwell_service.data.journal import key_of
from batchwell_service.data.scan_processes import Work, for_each_shard
from batchwell_service.data.scanning import with_progress
from batchwell_service.data.storage import Store, open_store
from batchwell_service.sources.annotations import (
    describe_fields,
    has_text,
    label_by_records,
    note_annotations,
)
from batchwell_service.sources.files import FileTable, pack_files
from batchwell_service.sources.formats import list_suffixes, note_unread_formats
from batchwell_service.sources.heads import heads_checksum
from batchwell_service.sources.patterns import find_files, split_pattern
from batchwell_service.sources.splits import (
    choose_files,
    is_training,
    split_word,
    splits_among,
    training_files,
)
from batchwell_service.sources.tar.layout import Layout
from batchwell_service.sources.tar.shard import (
    NUMBERS,
    SUFFIXES,
    TEXT_SPANS,
    TEXTS,
    TarOptions,
    scan_shard,
)

Arrays = dict[str, Array]
_LEAST_FOR_PROCESSES = 256 << 20  # bytes; less is scanned sooner than they would start
_MOST_TEXTS_ALONE = 200_000  # likewise, to compare
_OF_A_SHARD = ("summary", TEXT_SPANS)
_LEFT_OUT = {
    "further": (
        "images",
        "share their key with another and were left out; choose with 'image_suffix'",
    ),
    "other_kinds": ("members", "are of kinds that are not read"),
    "outranked": ("texts", "are not read, since their image has another of that kind; keep one"),
    "overruled": (".cls members", "replace another 'label' in the sample's .json member"),
}


def scan_shards(options: TarOptions, previous: Index | None) -> Scan:
    root, pattern = split_pattern(options.path, SUFFIXES)
    known = list(FileTable(previous, "shards", root).entries()) if previous else []
    places = {shard: number for number, shard in enumerate(known)}
    with open_store(root, is_patient=True) as store:
        shards = find_files(store, pattern, "tar")
        names = [name for name, _ in shards]
        if is_split_by_shard := bool(options.split and splits_among(names)):
            chosen = set(choose_files(names, str(options.split), options.path).own)
            shards = [shard for shard in shards if shard[0] in chosen]
        elif not (split_word(pattern) or options.layout):
            _refuse_splits(names, options)
        if previous and known == shards:
            return previous
        new = [shard for shard in shards if shard not in places]
        work = Work(_packed, store, (options.model_dump(mode="json"),), current_journal())
        jobs = [(key_of(name, *entry), name, entry.size) for name, entry in new]
        is_large = sum(entry.size for _, entry in new) >= _LEAST_FOR_PROCESSES
        packed = for_each_shard(work, jobs, 32 if store.is_remote else 4, is_large)
        # On this thread alone: np.load parses with `ast`, which is not safe on several in 3.11.
        results = (dict(np.load(io.BytesIO(each))) for each in packed)
        scanned = dict(zip(new, with_progress(results, len(new), "Indexing shards"), strict=True))
    arrays = _joined(
        [
            _part(previous, places[shard]) if previous and shard in places else scanned.pop(shard)
            for shard in shards
        ]
    )
    names = [name for name, _ in shards]
    arrays |= pack_files("shards", names, [entry for _, entry in shards])
    identity = fingerprint(
        names,
        arrays["starts"],
        arrays["spans"][:, 1],
        *(arrays[f"{text}.{part}"] for text in TEXTS for part in ("bytes", "starts")),
    )
    scan = Scan(identity, arrays, _facts(arrays, names, options), heads_checksum(arrays["heads"]))
    _lay_out(scan, options, is_split_by_shard)
    return scan


def refuse_other_texts(options: TarOptions, stored: Scan) -> None:
    """A shard keeps its size when a caption or a label in it is edited."""
    names = Texts(stored.arrays, "shards.names")
    starts, data = Texts(stored.arrays, TEXT_SPANS).buffers()
    noted = [data[start:end] for start, end in itertools.pairwise(starts)]
    root = split_pattern(options.path, SUFFIXES)[0]
    with open_store(root, is_patient=True) as store:
        shards = zip(names, stored["shards.sizes"].tolist(), noted, strict=True)
        jobs = [(0, name, size, each[:-8].hex()) for name, size, each in shards]
        is_large, threads = len(data) > 16 * _MOST_TEXTS_ALONE, 32 if store.is_remote else 1
        hashes = for_each_shard(Work(_hash_of_texts, store), jobs, threads, is_large)
        hashes = with_progress(hashes, len(jobs), "Comparing shards")
        for name, each, found in zip(names, noted, hashes, strict=True):
            if found != each[-8:]:
                raise Changed(f"{store.where(name)} holds other texts")


def _hash_of_texts(store: Store, name: str, size: int, spans: str) -> bytes:
    digest = xxhash.xxh3_64()
    if spans:
        with store.open(name, size, reads_ahead=False) as file:
            for start, length in struct.iter_unpack("qq", bytes.fromhex(spans)):
                file.seek(start)
                digest.update(file.read(length))
    return digest.digest()


def _refuse_splits(names: list[str], options: TarOptions) -> None:
    if splits := splits_among(names):
        other = next(n for n in splits if split_word(n) != split_word(splits[0]))
        raise InvalidInput(
            f"{options.path} holds {splits[0]!r} and {other!r}, which look like splits; choose "
            "one with 'split', or add 'layout: classes' to serve all"
        )


def _lay_out(scan: Scan, options: TarOptions, is_split_by_shard: bool) -> None:
    """Adds which items are rows, and their labels."""

    def widen(own: set[str]) -> set[str]:
        is_other_split = is_split_by_shard and not is_training(str(options.split))
        theirs = "the training split" if is_other_split else ""
        if not options.split and (training := training_files(options.path, SUFFIXES)):
            theirs = repr(training[1][0])
        if theirs:
            raise InvalidInput(
                f"{options.path} names its classes, and may lack some that {theirs} "
                "has, so one label could mean two classes; in both pipelines, list the names in "
                "'classes'"
            )
        return own

    inside = options.model_copy(update={"split": None}) if is_split_by_shard else options
    layout, records = Layout(Texts(scan.arrays, "members"), inside), Texts(scan.arrays, "records")
    labelling, notices = label_by_records(records, scan.facts["fields"], options, widen)
    if labelling := labelling or layout.labelling(widen):
        labelling.add_to(scan)
    if not layout.is_row.all():
        scan.arrays["repeats"] = layout.is_row.astype(np.uint8)
    scan.facts["notices"] += layout.notices + notices


def _packed(store: Store, options: dict[str, Any], name: str, size: int) -> bytes:
    arrays: dict[str, Any] = scan_shard(store, TarOptions.model_validate(options), name, size)
    np.savez(packed := io.BytesIO(), **arrays)
    return packed.getvalue()


def _part(index: Index, shard: int) -> Arrays:
    """One shard's share of an index, as `scan_shard` gave it."""
    first, end = index["starts"][shard : shard + 2]
    part = {name: index[name][first:end] for name in NUMBERS}
    for name in (*TEXTS, *_OF_A_SHARD):
        a, b = (first, end) if name in TEXTS else (shard, shard + 1)
        starts = index[f"{name}.starts"][a : b + 1]
        part[f"{name}.bytes"] = index[f"{name}.bytes"][starts[0] : starts[-1]]
        part[f"{name}.starts"] = starts - starts[0]
    return part


def _joined(parts: list[Arrays]) -> Arrays:
    arrays = {"starts": np.cumsum([0, *(len(part["sizes"]) for part in parts)], dtype=np.int64)}
    for name in (*TEXTS, *_OF_A_SHARD):
        lengths = [np.diff(part.pop(f"{name}.starts")) for part in parts]
        arrays[f"{name}.starts"] = np.cumsum(np.concatenate([[0], *lengths]), dtype=np.int64)
    for name in list(parts[0]):
        arrays[name] = np.concatenate([part.pop(name) for part in parts])
    return arrays


def _facts(arrays: Arrays, names: list[str], options: TarOptions) -> dict[str, Any]:
    summaries = [json.loads(text) for text in Texts(arrays, "summary")]
    if not len(arrays["sizes"]):
        suffixes: collections.Counter[str] = collections.Counter()
        for summary in summaries:
            suffixes.update(summary["suffixes"])
        raise InvalidInput(
            f"{options.path} holds no member with an image's suffix (found: "
            f"{list_suffixes(suffixes) or 'no files'}); correct the option 'path', or name the "
            "images' suffix in 'image_suffix'"
        )
    keys = {key for summary in summaries for key in summary["fields"]}
    fields = describe_fields(keys, bool(has_text(arrays, "captions").any()), options)
    notices = note_annotations(arrays, fields, "the .json members" if keys - {"label"} else None)
    if len(empty := np.flatnonzero(np.diff(arrays["starts"]) == 0)):
        notices.append(f"{len(empty)} shards, such as {names[empty[0]]!r}, hold no images")
    for key, (noun, fate) in _LEFT_OUT.items():
        if some := _some(summaries, key, noun):
            notices.append(f"{some} {fate}")
    if not options.image_suffix:
        others = (collections.Counter(summary["other_pictures"]) for summary in summaries)
        notices += note_unread_formats(sum(others, collections.Counter()))
        if unused := _some(summaries, "unused", "texts"):
            notices.append(f"{unused} belong to no row and are not read; name each after its image")
    if any(summary["has_rival_labels"] for summary in summaries):
        notices.append(
            "samples have several .cls members, which set no label and arrive as fields; name "
            "the label's member a.cls for a.jpg"
        )
    if sharing := sum(summary["sharing"] for summary in summaries):
        notices.append(
            f"{sharing} images share their key with another, yet each is a row; if they are parts "
            "of one sample, choose with 'image_suffix'"
        )
    if unread := next((summary["unread"] for summary in summaries if summary["unread"]), None):
        notices.append(
            f"{unread!r} is not read inside a shard; give each image a .txt or .json member"
        )
    has_text_ids = any(summary["has_text_ids"] for summary in summaries)
    return {"fields": fields, "notices": notices, "has_text_ids": has_text_ids}


def _some(summaries: list[dict[str, Any]], key: str, noun: str) -> str:
    """How many members the summaries count under `key`, with an example; empty for none."""
    found = [summary[key] for summary in summaries if summary[key][0]]
    total = sum(count for count, _ in found)
    return f"{total} {noun}, such as {found[0][1]!r}," if found else ""
