"""Finds a folder's images in torchvision's order, with their caption files. Opens none."""

import collections
import unicodedata
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash

from batchwell._errors import InvalidInput
from batchwell._wire.batch import Array
from batchwell_service.imaging.header import IMAGE_SUFFIXES
from batchwell_service.index import TextPacker, Texts
from batchwell_service.sources.annotations import METADATA, UNREAD_METADATA, check_caption_size
from batchwell_service.sources.image_set import list_suffixes, suffix_of
from batchwell_service.sources.storage import Entry, Files, Store

_UNREAD_IMAGES = ("heic", "heif", "jxl", "psd", "exr", "tga", "svg", "dng", "cr2", "nef", "arw")


@dataclass
class Directory:
    """The images of one directory, as flat arrays: a million objects would not fit."""

    path: str  # "" or "a/b/"
    names: Texts
    caption_names: Texts  # empty where there is none
    sizes: Array
    stamps: Array
    keys: Array  # each changes with the name or the state of an image or its caption file

    @property
    def class_name(self) -> str:
        return self.path.partition("/")[0]


@dataclass
class Listing:
    directories: list[Directory]
    metadata: dict[str, Entry]
    notices: list[str]

    def __len__(self) -> int:
        return sum(len(directory.keys) for directory in self.directories)

    def joined(self, column: str) -> Array:
        return np.concatenate([getattr(directory, column) for directory in self.directories])


def list_folder(
    store: Store,
    walk: Iterable[tuple[str, Files]],
    caption_suffixes: tuple[str, ...],
) -> Listing:
    directories, metadata = [], {}
    tables: list[str] = []
    suffixes: collections.Counter[str] = collections.Counter()
    for path, files in walk:
        suffixes.update(map(suffix_of, files))
        if METADATA in files:
            metadata[path + METADATA] = files[METADATA]
        else:
            tables += [path + name for name in UNREAD_METADATA if name in files]
        directories.append(_directory(store, path, files, caption_suffixes))
    # Images beside class folders come last, so that the others keep torchvision's places.
    directories.sort(key=lambda each: (not each.path, each.class_name, each.path[:-1]))
    listing = Listing(directories, dict(sorted(metadata.items())), [])
    if not len(listing):
        found = f"only {list_suffixes(suffixes)}" if suffixes else "it is empty"
        kind = "tar" if "tar" in suffixes else "lmdb" if "mdb" in suffixes else None
        advice = f"use 'type: {kind}'" if kind else "correct the option 'path'"
        raise InvalidInput(f"{store.where()} holds no images ({found}); {advice}")
    if unread := {suffix: suffixes[suffix] for suffix in _UNREAD_IMAGES if suffix in suffixes}:
        listing.notices.append(
            f"files of formats that are not read were left out ({list_suffixes(unread)}); "
            "convert them to JPEG or PNG"
        )
    if tables:
        listing.notices.append(
            f"{len(tables)} metadata files, such as {min(tables)!r}, are not read; convert them "
            f"to {METADATA}"
        )
    return listing


def _directory(
    store: Store, path: str, files: Files, caption_suffixes: tuple[str, ...]
) -> Directory:
    images = sorted(name for name in files if suffix_of(name) in IMAGE_SUFFIXES)
    names, captions, sizes, stamps = TextPacker(), TextPacker(), array("q"), array("q")
    keys, finder = array("Q"), _CaptionFinder(files, caption_suffixes)
    for name in images:
        entry, caption = files[name], finder.find(name)
        state = f"{path}{name}\0{entry.size} {entry.stamp}"
        if caption:
            check_caption_size(files[caption].size, store.where(path + caption))
            state += f"\0{caption}\0{files[caption].size} {files[caption].stamp}"
        names.add(name)
        captions.add(caption)
        sizes.append(entry.size)
        stamps.append(entry.stamp)
        keys.append(xxhash.xxh3_64_intdigest(state.encode("utf-8", "surrogateescape")))
    return Directory(
        path,
        Texts(names.arrays(""), ""),
        Texts(captions.arrays(""), ""),
        np.frombuffer(sizes, np.int64),
        np.frombuffer(stamps, np.int64),
        np.frombuffer(keys, np.uint64),
    )


class _CaptionFinder:
    """Pairs a.jpg with a.jpg.txt or a.txt, whatever the suffix's case or the accents' form."""

    def __init__(self, files: Files, suffixes: tuple[str, ...]) -> None:
        self._files, self._suffixes = files, suffixes
        self._respelt: dict[str, str] = {}
        self._has_any = False
        endings = tuple(f".{suffix}" for suffix in suffixes)
        for name in files:
            if name.lower().endswith(endings):
                self._has_any = True
                plain = unicodedata.normalize("NFC", f"{name.rpartition('.')[0]}.{suffix_of(name)}")
                if plain != name:
                    self._respelt[plain] = min(name, self._respelt.get(plain, name))

    def find(self, image: str) -> str:
        if self._has_any:
            image = unicodedata.normalize("NFC", image)
            for suffix in self._suffixes:
                for stem in (image, image.rpartition(".")[0]):
                    name = f"{stem}.{suffix}"
                    if name in self._files or (name := self._respelt.get(name, "")):
                        return name
        return ""
