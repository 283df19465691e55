"""Finds the files that annotations name, never outside the images folder."""

import collections
import os
import posixpath
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.spelling import composed, folded
from batchwell_service.data.storage import MISSING, open_store
from batchwell_service.sources.files import states_of

_Parts = tuple[str, ...]
_FROM_ELSEWHERE = re.compile(r"[/\\]|\w+:|\.\.[/\\]")


class Located(NamedTuple):
    names: list[str]
    states: Array
    advice: str = ""  # about a missing photo's namesake


def locate(root: Path, requested: Sequence[str]) -> Located:
    """Sets are moved folder by folder, so no photo is taken for its name alone."""
    names = [_inside(name) if "/" in name or "\\" in name else name for name in requested]
    states = states_of(store := open_store(root), names)
    lost = np.flatnonzero(states[:, 0] == MISSING).tolist()
    if not lost:
        return Located(names, states)
    disk = _Disk(root)
    for number, name in _moved(disk, requested, names, set(lost)).items():
        names[number] = name
    states[lost] = states_of(store, [names[number] for number in lost])
    missing = [requested[number] for number in lost if states[number, 0] == MISSING]
    return Located(names, states, disk.advice(missing[0]) if missing else "")


class _Disk:
    """The files below the root, by folder and by name, both without case."""

    def __init__(self, root: Path) -> None:
        self._folders: dict[_Parts, dict[str, list[str]]] = {}
        for folder, _, files in os.walk(root):
            parts = Path(folder).relative_to(root).parts
            held = self._folders.setdefault(tuple(map(folded, parts)), {})
            for name in files:
                held.setdefault(folded(name), []).append("/".join((*parts, name)))
        self._ending_in = collections.defaultdict(list)
        for key in self._folders:
            for start in range(1, len(key) + 1):
                self._ending_in[key[start:]].append(key)

    def folder_for(self, written: _Parts, names: list[str], may_move: bool) -> _Parts | None:
        """The folder itself, else one whose path is longer or shorter at its start."""

        def count(folder: _Parts) -> int:
            held = self._folders.get(folder, {})
            return sum(bool(_matches(held, name)) for name in names)

        if count(written) or not may_move:
            return written
        half = len(names) / 2
        large = (each for each in self._ending_in[written] if len(self._folders[each]) > half)
        deeper = [each for each in large if count(each) > half]
        if deeper:
            return deeper[0] if len(deeper) == 1 else None
        return next(filter(count, (written[at:] for at in range(1, len(written) + 1))), None)

    def file_for(self, folder: _Parts, name: str) -> str | None:
        found = _matches(self._folders.get(folder, {}), name)
        exact = [each for each in found if composed(posixpath.basename(each)) == composed(name)]
        return (exact or found)[0] if len(exact or found) == 1 else None

    def advice(self, missing: str) -> str:
        name = _split(missing)[1]
        namesakes = sorted(each for held in self._folders.values() for each in _matches(held, name))
        if not namesakes:
            return ""
        return (
            f"{' or '.join(map(repr, namesakes[:3]))} may be another photo than {missing!r}; if it "
            "is the same, point the option 'images' at its folder, or correct its file_name"
        )


def _moved(
    disk: _Disk, requested: Sequence[str], names: list[str], lost: set[int]
) -> dict[int, str]:
    by_folder: dict[_Parts, dict[int, str]] = collections.defaultdict(dict)
    for number, path in enumerate(requested):
        written, name = _split(path)
        by_folder[written][number] = name
    found: dict[int, str] = {}
    claims = collections.defaultdict(set)  # for each file, the paths that come to it
    for written, photos in by_folder.items():
        # Where some relative paths hold, the others lead to photos that are really missing.
        may_move = len(lost) == len(names) or _FROM_ELSEWHERE.match(requested[min(photos)])
        folder: _Parts | None = written
        if lost.issuperset(photos):
            folder = disk.folder_for(written, list(photos.values()), bool(may_move))
        if folder is None:
            continue
        for number, name in photos.items():
            if file := disk.file_for(folder, name) if number in lost else names[number]:
                found[number] = file
                claims[file].add((written, name))
    # If a/1.jpg and b/1.jpg come to one file, its folder cannot be told to be either.
    contested = [paths for paths in claims.values() if len(paths) > 1]
    rivals = [{written for written, _ in paths} for paths in contested]
    doubtful = {written for folders in rivals if len(folders) > 1 for written in folders}
    return {
        number: found[number]
        for written, photos in by_folder.items()
        for number in lost.intersection(photos)
        if written not in doubtful and number in found and len(claims[found[number]]) == 1
    }


def _inside(name: str) -> str:
    """The name as a path below the root. What points above it cannot exist afterwards."""
    return posixpath.normpath(name.replace("\\", "/")).replace("../", "(up)/").lstrip("/")


def _split(path: str) -> tuple[_Parts, str]:
    """Label Studio writes addresses, such as `/data/local-files/?d=cats%2Fmy%20photo.jpg`."""
    if "?d=" in path:
        path = urllib.parse.unquote(path.rpartition("?d=")[2])
    *folder, name = _inside(path).split("/")
    return tuple(folded(urllib.parse.unquote(part)) for part in folder), name


def _matches(held: dict[str, list[str]], name: str) -> list[str]:
    return held.get(folded(name)) or held.get(folded(urllib.parse.unquote(name)), [])
