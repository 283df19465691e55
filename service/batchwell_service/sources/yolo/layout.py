"""Finds a YOLO split's photos and label files."""

import functools
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from batchwell._errors import InvalidInput
from batchwell_service.imaging.header import IMAGE_SUFFIXES
from batchwell_service.sources.image_set import suffix_of
from batchwell_service.sources.storage import open_store
from batchwell_service.sources.storage.base import is_junk
from batchwell_service.sources.yolo.data_file import DataFile, plain_split
from batchwell_service.text import read_text

# What double quotes make of a backslash and the first letter of a folder, as in "data\train".
_ESCAPED = re.compile(r"[\x00-\x1f\x85\u2028\u2029]")


class Layout(NamedTuple):
    folder: Path  # the deepest one that holds all the photos
    photos: list[str]  # from `folder`, in order
    labels: list[str]  # absolute
    stray_labels: list[str]  # the names of label files without a photo


def find_layout(data: DataFile, split: str, root: Path | None) -> Layout:
    home, paths = data.file.parent, set[str]()
    entries: dict[str, str] = {}  # by where they lead
    for entry in data.entries(split):
        base = "" if root else data.root
        _refuse_escapes(data.file, {"path": base, split: entry})
        found = _entry(root or home, base, entry, split)
        if found is None:
            raise InvalidInput(
                f"{data.file} names {entry!r} under {split!r}, which does not exist from "
                f"{root or home}; mend it, or set the option 'root' to the set's folder"
            )
        if _parts(first := entries.setdefault(found, entry)) != _parts(entry):
            raise InvalidInput(
                f"{data.file} names {first!r} and {entry!r} under {split!r}, but only {found} "
                "exists for both; mend or remove one of them"
            )
        paths.update(_walk(found) if os.path.isdir(found) else _listed(Path(found)))
    if not paths:
        raise InvalidInput(f"{data.file} leads to no photos under {split!r}; mend that entry")
    ordered = sorted(paths)
    folder = os.path.commonpath({os.path.dirname(path) for path in ordered})
    start = len(os.path.join(folder, ""))
    label_folder = functools.cache(_label_folder)
    labels = [
        f"{label_folder(parent)}/{os.path.splitext(name)[0]}.txt"
        for parent, name in map(os.path.split, ordered)
    ]
    # A list of photos may take just some of a folder's.
    strays = _strays(labels) if all(map(os.path.isdir, entries)) else []
    return Layout(Path(folder), [path[start:] for path in ordered], labels, strays)


def _refuse_escapes(file: Path, paths: dict[str, str]) -> None:
    for key, path in paths.items():
        if _ESCAPED.search(path.removesuffix("\n")):  # a block scalar ends with one
            raise InvalidInput(
                f"{file}: the path {path!r} under {key!r} holds a control character, since a "
                "backslash in double quotes begins an escape; write it with forward slashes, "
                "or in single quotes"
            )


def _entry(home: Path, base: str, entry: str, split: str) -> str | None:
    written, own = posixpath.join(_forward(base), _forward(entry)), _parts(entry)
    if own and plain_split(own[-1].removesuffix(".txt")) == plain_split(split):
        own = own[-1:]  # this end is no other split's
    return _resolve(home, written, os.path.exists, len(own))


def _parts(path: str) -> list[str]:
    return [part for part in _forward(path).split("/") if part not in ("", ".", "..")]


def _forward(path: str) -> str:
    return path.strip().replace("\\", "/")


def _resolve(home: Path, written: str, exists: Callable[[str], bool], own_parts: int) -> str | None:
    """Exports are moved, and keep paths such as ../train/images or /content/set/images/train.

    So the path's ends are tried from `home` too, but none so short as to be another split's.
    """
    parts, shortest = _parts(written), min(2, own_parts)
    ends = ("/".join(parts[at:]) for at in range(len(parts) - shortest + 1))
    candidates = (os.path.normpath(os.path.join(home, each)) for each in (written, *ends))
    return next(filter(exists, candidates), None)


def _walk(folder: str) -> Iterator[str]:
    for below, files in open_store(Path(folder)).walk():
        prefix = os.path.join(folder, below)
        yield from (prefix + name for name in files.names() if suffix_of(name) in IMAGE_SUFFIXES)


def _listed(file: Path) -> Iterator[str]:
    @functools.cache
    def folder_of(written: str) -> str:
        found = _resolve(file.parent, written, os.path.isdir, len(_parts(written)))
        return found or os.path.normpath(file.parent / written)

    for line in filter(None, map(_forward, read_text(file).splitlines())):
        parent, name = posixpath.split(line.strip('"'))
        yield os.path.join(folder_of(parent), name)


def _strays(labels: list[str]) -> list[str]:
    known = set(labels)
    return sorted(
        name
        for folder in filter(os.path.isdir, {label.rpartition("/")[0] for label in labels})
        for name in os.listdir(folder)
        if suffix_of(name) == "txt" and f"{folder}/{name}" not in known
        if not is_junk(name) and name != "classes.txt"
    )


def _label_folder(photo_folder: str) -> str:
    """The last `images` in the path becomes `labels`. Failing that, labels lie beside photos."""
    before, found, after = f"{photo_folder}/".rpartition("/images/")
    labels = f"{before}/labels/{after}".rstrip("/")
    return labels if found and os.path.isdir(labels) else photo_folder
