"""Finds a YOLO split's photos and label files."""

import collections
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.spelling import folded
from batchwell_service.data.storage import open_store
from batchwell_service.data.storage.base import is_junk
from batchwell_service.sources.formats import has_image_suffix, suffix_of
from batchwell_service.sources.yolo.data_file import DataFile
from batchwell_service.sources.yolo.paths import Paths


class Layout(NamedTuple):
    folder: Path  # the deepest one that holds all the photos
    photos: list[str]  # from `folder`, in order
    labels: list[str]  # absolute
    stray_labels: list[str]  # the names of label files without a photo
    repeats: list[str]  # the photos that the split names more than once


def find_layout(data: DataFile, split: str, root: Path | None) -> Layout:
    written, paths = Paths(data, root), collections.Counter[str]()
    places = [written.place_of(entry, split) for entry in data.entries(split)]
    for place in places:
        paths.update(
            _walk(place) if os.path.isdir(place) else _as_on_disk(list(written.listed(Path(place))))
        )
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
    labels = _as_on_disk(labels)
    # A list of photos may take just some of a folder's.
    strays = _strays(labels) if all(map(os.path.isdir, places)) else []
    repeats = [path[start:] for path in ordered if paths[path] > 1]
    return Layout(Path(folder), [path[start:] for path in ordered], labels, strays, repeats)


def find_places(data: DataFile, split: str, root: Path | None) -> tuple[list[Path], dict[str, str]]:
    """The split's lists of photos, and each folder of photos with that of its labels."""
    written = Paths(data, root)
    places = [written.place_of(entry, split) for entry in data.entries(split)]
    lists = [Path(place) for place in places if not os.path.isdir(place)]
    places += [place.path for file in lists for _, place, _ in written.folders_listed(file)]
    return lists, {place: _label_folder(place) for place in filter(os.path.isdir, places)}


def _walk(folder: str) -> Iterator[str]:
    for below, files in open_store(Path(folder)).walk():
        prefix = os.path.join(folder, below)
        yield from (prefix + name for name in files.names() if has_image_suffix(name))


def _as_on_disk(paths: list[str]) -> list[str]:
    """A name may differ from its file's in case or in its accents' form, if no other does."""
    asked, respelled = collections.defaultdict(set), {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        asked[folder].add(name)
    for folder in filter(os.path.isdir, asked):
        held = set(os.listdir(folder))
        if lost := asked[folder] - held:
            spare, wanted = collections.defaultdict(list), collections.Counter(map(folded, lost))
            for name in held - asked[folder]:
                spare[folded(name)].append(name)
            for name in lost:
                if len(spare[key := folded(name)]) == wanted[key] == 1:
                    respelled[f"{folder}/{name}"] = f"{folder}/{spare[key][0]}"
    return [respelled.get(path, path) for path in paths]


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
