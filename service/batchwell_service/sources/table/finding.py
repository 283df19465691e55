"""Finds the files of a table, and those of its set's other splits."""

import collections
import contextlib
import functools
import json
import posixpath
import re
from typing import NamedTuple

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.storage import Entry, Store
from batchwell_service.sources.formats import list_suffixes, suffix_of
from batchwell_service.sources.patterns import find_files
from batchwell_service.sources.splits import choose_files, is_training, split_of_file, split_word
from batchwell_service.sources.table.options import TableOptions
from batchwell_service.sources.tabular.file import FORMATS, TableFile

_TAKEN_FROM_A_FOLDER = (
    ("parquet", "pq"),
    ("arrow", "feather"),
    ("csv", "tsv"),
    ("jsonl", "ndjson"),
)
_LEFT_BY_TOOLS = re.compile(r"(^|/)(cache-[^/]*\.arrow$|_[^/]*/)")  # by datasets' map, and by Spark


class Found(NamedTuple):
    own: list[TableFile]
    of_other_splits: list[TableFile]


def find_tables(store: Store, pattern: str, options: TableOptions) -> Found:
    listed = (
        find_files(store, pattern, "parquet") if pattern or not store.can_list else _walk(store)
    )
    files = [TableFile(store, *each) for each in listed]
    if len(files) > 1:
        files = [file for file in files if not _LEFT_BY_TOOLS.search(file.name)] or files
    for file in files:
        if not file.format:
            raise InvalidInput(
                f"{file.where} is no table that can be read; unpack it, or save it as Parquet, "
                "Arrow, CSV, TSV or JSON lines, with that suffix"
            )
        if file.format != files[0].format:
            raise InvalidInput(
                f"{files[0].where} and {file.name!r} differ in format; narrow 'path'"
            )
    if files[0].format == "Arrow" and len(files) > 1:
        files = _as_last_saved(files)
    found = _choose_split(files, pattern, options)
    if not pattern:
        _refuse_several_tables(found.own)
    return found


def _walk(store: Store) -> list[tuple[str, Entry]]:
    """The files of the most likely format."""
    found, suffixes = [], collections.Counter[str]()
    for name, entry in store.entries():
        suffixes[suffix := suffix_of(posixpath.basename(name))] += 1
        found += [(name, entry)] if suffix in FORMATS else []
    for wanted in _TAKEN_FROM_A_FOLDER:
        if taken := sorted(each for each in found if suffix_of(each[0]) in wanted):
            return taken
    seen = f"only {list_suffixes(suffixes)}" if suffixes else "it is empty"
    raise InvalidInput(f"{store.where()} holds no table ({seen}); correct the option 'path'")


def _choose_split(files: list[TableFile], pattern: str, options: TableOptions) -> Found:
    by_name = {file.name: file for file in files}
    if options.split:
        chosen = choose_files(list(by_name), options.split, options.path)
        return Found(*([by_name[name] for name in names] for names in chosen))
    examples = {split_of_file(name): name for name in by_name}
    words = {split and split_word(split) for split in examples}
    if len(words) > 1 and not split_word(pattern):
        first, second, *_ = examples.values()
        known = sorted(filter(None, examples))
        raise InvalidInput(
            f"{options.path} holds {first!r} and {second!r}, which look like splits; add 'split: "
            f"{next(filter(is_training, known), known[0])}', or name the files that you want in "
            "'path'"
        )
    return Found(files, [])


def _refuse_several_tables(files: list[TableFile]) -> None:
    """In a folder: texts of different names, or a split in several configurations."""
    if files[0].format in ("Parquet", "Arrow"):
        named = (file for file in files if split_word(posixpath.basename(file.name)))
        kinds = {re.sub(r"[^/]*=[^/]*", "", posixpath.dirname(file.name)): file for file in named}
    else:
        kinds = {re.sub(r"\d+", "", file.name): file for file in files}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise InvalidInput(
            f"{first.store.where()} holds {first.name!r} and {second.name!r}; name the one table "
            "in 'path'"
        )


def _as_last_saved(files: list[TableFile]) -> list[TableFile]:
    """`save_to_disk` leaves an earlier call's shards behind, and lists its own in state.json."""

    @functools.cache
    def listed(folder: str) -> set[str] | None:
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            state = json.loads(files[0].store.read(posixpath.join(folder, "state.json"))[0])
            return {posixpath.join(folder, each["filename"]) for each in state["_data_files"]}
        return None

    return [f for f in files if f.name in (listed(posixpath.dirname(f.name)) or [f.name])] or files
