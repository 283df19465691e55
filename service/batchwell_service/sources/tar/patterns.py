"""Finds the shards that a path names: a file, a folder, wildcards or {000..099}."""

import re
import urllib.parse
from pathlib import Path

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Url
from batchwell_service.data.storage import Store

MAX_SHARDS = 200_000
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?\[]")
_WHOLE_FOLDER = "**/*.[tT][aA][rR]"


def split_pattern(path: Path | Url) -> tuple[Path | Url, str]:
    """The fixed folder, and the pattern below it."""
    if isinstance(path, Path):
        # By what exists, since a real folder may have brackets in its name.
        root = next(each for each in (path, *path.parents) if each.is_dir())
        return root, _WHOLE_FOLDER if root == path else path.relative_to(root).as_posix()
    is_web = path.root.startswith("http")
    address, mark, query = path.root.partition("?") if is_web else (path.root, "", "")
    parts = address.split("/")  # the first three are the scheme, nothing and the host
    fixed = next((n for n in range(3, len(parts)) if re.search(r"[*?\[{]", parts[n])), None)
    if fixed is None:
        if len(parts) == 3 or not (is_web or re.search(r"\.(tar|tgz)\b", parts[-1].lower())):
            return path, _WHOLE_FOLDER
        fixed = len(parts) - 1
    pattern = "/".join(parts[fixed:]) or _WHOLE_FOLDER
    folder = Url("/".join(parts[:fixed]) + mark + query)
    return folder, urllib.parse.unquote(pattern) if is_web else pattern


def find_shards(store: Store, pattern: str) -> list[str]:
    """A name without wildcards is returned whether it exists or not."""
    names = []
    for each in _expand(pattern):
        if not _WILDCARD.search(each) or (not store.is_remote and store.stat(each)):
            names.append(each)
        elif not store.can_list:
            raise InvalidInput(
                f"{store.where()} cannot be listed; name its shards in the option 'path', as in "
                "shard-{000..099}.tar"
            )
        elif matches := store.glob(each):
            names += matches
        else:
            shown = "*.tar" if each == _WHOLE_FOLDER else each
            raise InvalidInput(f"no file matches {store.where(shown)}; correct the option 'path'")
    return list(dict.fromkeys(names))


def _expand(pattern: str) -> list[str]:
    expanded, at = [""], 0
    for braces in _BRACES.finditer(pattern):
        first, last, listed = braces.groups()
        count = listed.count(",") + 1 if listed else abs(int(last) - int(first)) + 1
        if count * len(expanded) > MAX_SHARDS:
            raise InvalidInput(
                f"{pattern} names over {MAX_SHARDS:,} shards; correct the option 'path'"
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
