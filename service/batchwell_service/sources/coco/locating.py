"""Finds the files that annotations name, never outside the images folder."""

import collections
import os
import posixpath
import unicodedata
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchwell._wire.batch import Array
from batchwell_service.sources.files import MISSING, stat_files


class Located(NamedTuple):
    names: list[str]
    sizes: Array
    mtimes: Array


def locate(root: Path, requested: Sequence[str]) -> Located:
    """A name that leads nowhere, or outside, is tried by its base name, if that is unique."""
    names = [_inside(name) if "/" in name or "\\" in name else name for name in requested]
    sizes, mtimes = stat_files(root, names)
    lost = np.flatnonzero(sizes == MISSING).tolist()
    if lost:
        on_disk, distinct = _files_below(root), set(requested)
        # Where the file's paths hold, a namesake in another folder is another photo.
        sound = {posixpath.dirname(names[at]) for at in np.flatnonzero(sizes != MISSING)} - {""}
        stand_ins: dict[int, str] = {}
        for spell in (_base_name, _loose_name):
            found, asked = collections.defaultdict(list), collections.Counter(map(spell, distinct))
            for name in on_disk:
                found[spell(name)].append(name)
            for number in lost:
                base, folder = spell(requested[number]), posixpath.dirname(names[number])
                # If a/1.jpg is missing, b/1.jpg is no stand-in for it when the file names both.
                is_unique = len(found[base]) == 1 and asked[base] == 1
                if is_unique and (
                    folder not in sound or posixpath.dirname(found[base][0]) == folder
                ):
                    stand_ins.setdefault(number, found[base][0])
            if len(stand_ins) == len(lost):
                break
        names = [stand_ins.get(number, name) for number, name in enumerate(names)]
        sizes[lost], mtimes[lost] = stat_files(root, [names[number] for number in lost])
    return Located(names, sizes, mtimes)


def _inside(name: str) -> str:
    """The name as a path below the root. What points above it cannot exist afterwards."""
    return posixpath.normpath(name.replace("\\", "/")).replace("../", "(up)/").lstrip("/")


def _base_name(name: str) -> str:
    return unicodedata.normalize("NFC", posixpath.basename(name.replace("\\", "/")))


def _loose_name(name: str) -> str:
    """Windows ignores case, and Label Studio writes addresses, such as `?d=my%20photo.jpg`."""
    return _base_name(urllib.parse.unquote(name.rpartition("?d=")[2])).casefold()


def _files_below(root: Path) -> list[str]:
    found: list[str] = []
    for folder, _, files in os.walk(root):
        prefix = "" if folder == str(root) else f"{Path(folder).relative_to(root).as_posix()}/"
        found += (prefix + name for name in files)
    return found
