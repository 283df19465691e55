"""Finds the files that annotations name, never outside the images folder."""

import collections
import os
import posixpath
import unicodedata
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
        on_disk, asked = _by_base_name(root), collections.Counter(map(_base_name, set(requested)))
        for number in lost:
            base = _base_name(requested[number])
            # If a/1.jpg is missing, b/1.jpg is no stand-in for it when the file names both.
            if len(on_disk[base]) == 1 and asked[base] == 1:
                names[number] = on_disk[base][0]
        sizes[lost], mtimes[lost] = stat_files(root, [names[number] for number in lost])
    return Located(names, sizes, mtimes)


def _inside(name: str) -> str:
    """The name as a path below the root. What points above it cannot exist afterwards."""
    return posixpath.normpath(name.replace("\\", "/")).replace("../", "(up)/").lstrip("/")


def _base_name(name: str) -> str:
    return unicodedata.normalize("NFC", posixpath.basename(name.replace("\\", "/")))


def _by_base_name(root: Path) -> dict[str, list[str]]:
    found = collections.defaultdict(list)
    for folder, _, files in os.walk(root):
        relative = Path(folder).relative_to(root)
        for name in files:
            found[_base_name(name)].append((relative / name).as_posix())
    return found
