"""Finds the files of a table, and those of its set's other splits."""

import collections
import re
from typing import NamedTuple

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import suggest
from batchwell_service.data.storage import Entry, Store
from batchwell_service.sources.image_set import list_suffixes, suffix_of
from batchwell_service.sources.layouts import is_training, split_word
from batchwell_service.sources.patterns import find_files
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
    found = _choose_split(files, pattern, options)
    kinds = {re.sub(r"\d+", "", file.name): file for file in found.own}
    if not pattern and len(kinds) > 1 and files[0].format not in ("Parquet", "Arrow"):
        first, second, *_ = (file.name for file in kinds.values())
        raise InvalidInput(
            f"{store.where()} holds {first!r} and {second!r}; name the table in 'path'"
        )
    return found


def _walk(store: Store) -> list[tuple[str, Entry]]:
    """The files of the most likely format."""
    found, suffixes = [], collections.Counter[str]()
    for folder, files in store.walk():
        for name, *entry in zip(files.names(), files.sizes, files.stamps, strict=True):
            suffixes[suffix := suffix_of(name)] += 1
            found += [(folder + name, Entry(*entry))] if suffix in FORMATS else []
    for wanted in _TAKEN_FROM_A_FOLDER:
        if taken := sorted(each for each in found if suffix_of(each[0]) in wanted):
            return taken
    seen = f"only {list_suffixes(suffixes)}" if suffixes else "it is empty"
    raise InvalidInput(f"{store.where()} holds no table ({seen}); correct the option 'path'")


def _choose_split(files: list[TableFile], pattern: str, options: TableOptions) -> Found:
    words = [split_word(file.name) for file in files]
    known = sorted(set(filter(None, words)))
    if not (chosen := options.split):
        if known and len(set(words)) > 1 and not split_word(pattern):
            other = next(file for file, word in zip(files, words, strict=True) if word != words[0])
            raise InvalidInput(
                f"{options.path} holds {files[0].name!r} and {other.name!r}, which look like "
                f"splits; add 'split: {next(filter(is_training, known), known[0])}', or name the "
                "files that you want in 'path'"
            )
        return Found(files, [])
    naming = re.compile(rf"(?<![a-z0-9]){re.escape(chosen.lower())}(?![a-z_])")
    found = Found([], [])
    for file, word in zip(files, words, strict=True):
        if word == chosen.lower() if chosen.lower() in known else naming.search(file.name.lower()):
            found.own.append(file)
        elif word or not known:
            found.of_other_splits.append(file)
    if not found.own:
        advice = suggest(chosen, known) if known else "remove it; for a column, use 'where'"
        raise InvalidInput(
            f"no file of {options.path} is named after {chosen!r}; for 'split', {advice}"
        )
    return found
