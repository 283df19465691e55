"""Finds the files that a path names: a file, a folder, wildcards or {000..099}."""

import re
import urllib.parse
from collections.abc import Collection
from pathlib import Path

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Url
from batchwell_service.data.scanning import CONCURRENT_READS, in_parallel
from batchwell_service.data.storage import Entry, Store

MAX_FILES = 200_000
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?\[]")


def split_pattern(path: Path | Url, suffixes: Collection[str]) -> tuple[Path | Url, str]:
    """The fixed folder, and the pattern below it, which is empty if `path` is that folder."""
    if isinstance(path, Path):
        # By what exists, since a real folder may have brackets in its name.
        root = next(each for each in (path, *path.parents) if each.is_dir())
        return root, "" if root == path else path.relative_to(root).as_posix()
    is_web = path.root.startswith("http")
    address, mark, query = path.root.partition("?") if is_web else (path.root, "", "")
    parts = address.split("/")  # the first three are the scheme, nothing and the host
    fixed = next((n for n in range(3, len(parts)) if re.search(r"[*?\[{]", parts[n])), None)
    if fixed is None:
        is_file = re.search(rf"\.({'|'.join(suffixes)})\b", parts[-1].lower())
        if len(parts) == 3 or not (is_web or is_file):
            return path, ""
        fixed = len(parts) - 1
    pattern = "/".join(parts[fixed:])
    folder = Url("/".join(parts[:fixed]) + mark + query)
    return folder, urllib.parse.unquote(pattern) if is_web else pattern


def find_files(store: Store, pattern: str, suffix: str) -> list[tuple[str, Entry]]:
    """Without a pattern, all that have the suffix."""
    names, files = matching_names(store, pattern, suffix), []
    for name, entry in zip(names, in_parallel(store.stat, names, CONCURRENT_READS), strict=True):
        if entry is None:
            raise InvalidInput(f"{store.where(name)} does not exist; correct the option 'path'")
        files.append((name, entry))
    return files


def matching_names(store: Store, pattern: str, suffix: str) -> list[str]:
    in_any_case = "".join(f"[{letter}{letter.upper()}]" for letter in suffix)
    names = []
    for each in _expand(pattern or f"**/*.{in_any_case}"):
        if not _WILDCARD.search(each) or (not store.is_remote and store.stat(each)):
            names.append(each)
        elif not store.can_list:
            raise InvalidInput(
                f"{store.where()} cannot be listed; name its shards in the option 'path', as in "
                f"shard-{{000..099}}.{suffix}"
            )
        elif matches := store.glob(each):
            names += matches
        else:
            shown = each if pattern else f"*.{suffix}"
            raise InvalidInput(f"no file matches {store.where(shown)}; correct the option 'path'")
    return list(dict.fromkeys(names))


def _expand(pattern: str) -> list[str]:
    expanded, at = [""], 0
    for braces in _BRACES.finditer(pattern):
        first, last, listed = braces.groups()
        count = listed.count(",") + 1 if listed else abs(int(last) - int(first)) + 1
        if count * len(expanded) > MAX_FILES:
            raise InvalidInput(
                f"{pattern} names over {MAX_FILES:,} shards; correct the option 'path'"
            )
        if listed:
            choices = listed.split(",")
        else:
            width = len(first) if first.startswith("0") else 0
            lowest = min(int(first), int(last))
            choices = [str(lowest + n).zfill(width) for n in range(count)]
        between, at = pattern[at : braces.start()], braces.end()
        expanded = [start + between + choice for start in expanded for choice in choices]
    return [start + pattern[at:] for start in expanded]
