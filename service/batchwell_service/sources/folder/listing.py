"""Finds a folder's images in torchvision's order, with their caption files. Opens none."""

import collections
import unicodedata
from array import array
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.imaging.header import IMAGE_SUFFIXES
from batchwell_service.data.index import TextPacker, Texts, pack_texts
from batchwell_service.data.storage import Entry, Files, Store
from batchwell_service.sources import companions
from batchwell_service.sources.annotations import (
    MAX_CAPTION_BYTES,
    METADATA,
    UNREAD_METADATA,
    too_long,
)
from batchwell_service.sources.folder.name_table import NameTable
from batchwell_service.sources.formats import list_suffixes, note_unread_formats, suffix_of
from batchwell_service.sources.lookalikes import may_hold_captions

_NO_CAPTIONS = ("readme", "license", "licence")  # how the names of other text files begin
_OTHER_SOURCES = {"tar": "tar", "mdb": "lmdb", "parquet": "table", "arrow": "table"}
_MOST_LOOKALIKES = 100


@dataclass
class Directory:
    """The images of one directory, as flat arrays: a million objects would not fit."""

    path: str  # "" or "a/b/"
    names: Texts
    caption_names: Texts  # empty where there is none
    states: Array  # a size and a stamp for each
    keys: Array  # each changes with the name or the state of an image or its caption file

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def top(self) -> str:
        return self.path.partition("/")[0]

    def without(self, is_left_out: Array) -> "Directory":
        kept = np.flatnonzero(~is_left_out)
        names, captions = (
            Texts(pack_texts("", (texts[at] for at in kept.tolist())), "")
            for texts in (self.names, self.caption_names)
        )
        return Directory(self.path, names, captions, self.states[kept], self.keys[kept])


@dataclass
class Listing:
    directories: list[Directory]
    metadata: dict[str, Entry]
    notices: list[str]
    lookalikes: list[str]  # some of the files below its top that may hold captions
    left_out: "_Tally"  # companions

    def __len__(self) -> int:
        return sum(map(len, self.directories))

    def names(self) -> Iterator[str]:
        for directory in self.directories:
            for name in directory.names:
                yield directory.path + name

    def leave_out_companions(self, spares_top: bool) -> None:
        folders = companions.companion_folders(
            (d.path for d in self.directories if len(d)), spares_top
        )
        self.leave_out(
            lambda d: set(d.names) if d.path.startswith(folders) else companions.sidecars(d.names)
        )

    def leave_out(self, names_in: Callable[[Directory], Container[str]]) -> None:
        """A top folder that loses all its images is no class."""
        touched = set()
        for number, directory in enumerate(self.directories):
            if names := names_in(directory):
                is_left_out = np.fromiter((name in names for name in directory.names), bool)
                self.directories[number] = directory.without(is_left_out)
                self.left_out.add(
                    directory.path + directory.names[int(is_left_out.argmax())],
                    int(is_left_out.sum()),
                )
                touched.add(directory.top)
        emptied = touched - {each.top for each in self.directories if len(each)}
        self.directories = [each for each in self.directories if each.top not in emptied]

    def joined(self, column: str) -> Array:
        return np.concatenate([getattr(directory, column) for directory in self.directories])


@dataclass
class _Tally:
    count: int = 0
    first: str = ""

    def __bool__(self) -> bool:
        return bool(self.count)

    def add(self, name: str, count: int = 1) -> None:
        self.count, self.first = self.count + count, min(self.first or name, name)


def list_folder(
    store: Store,
    walk: Iterable[tuple[str, Files]],
    caption_suffixes: tuple[str, ...],
) -> Listing:
    directories, metadata = [], {}
    tables: list[str] = []
    lookalikes: list[str] = []
    strays, unread, lacks_caption = _Tally(), _Tally(), False
    suffixes: collections.Counter[str] = collections.Counter()
    for path, files in walk:
        images, captions, found = array("q"), _CaptionFinder(files, caption_suffixes), {}
        records = _CaptionFinder(files, () if "json" in caption_suffixes else ("json",))
        for number, name in enumerate(files.names()):
            suffixes[suffix := suffix_of(name)] += 1
            if suffix in IMAGE_SUFFIXES:
                images.append(number)
            elif name.lower() in (*METADATA, *UNREAD_METADATA):
                found[name] = Entry(files.sizes[number], files.stamps[number])
            if path and len(lookalikes) < _MOST_LOOKALIKES and suffix not in IMAGE_SUFFIXES:
                lookalikes += [path + name] if may_hold_captions(name) else []
            captions.consider(number, name)
            records.consider(number, name)
        if chosen := next((name for name in METADATA if name in found), None):
            metadata[path + chosen] = found[chosen]
        else:
            tables += [path + name for name in found]
        directories.append(directory := _directory(store, path, files, images, captions))
        lacks_caption = lacks_caption or not all(directory.caption_names)
        for finder in (captions, records):
            for name, has_image in finder.unread(directory.names):
                if has_image or finder is captions:
                    (unread if has_image else strays).add(path + name)
    # Images beside class folders come last, so that the others keep torchvision's places.
    directories.sort(key=lambda each: (not each.path, each.top, each.path[:-1]))
    listing = Listing(directories, dict(sorted(metadata.items())), [], sorted(lookalikes), _Tally())
    if not len(listing):
        seen = f"only {list_suffixes(suffixes)}" if suffixes else "it is empty"
        kind = next((kind for suffix, kind in _OTHER_SOURCES.items() if suffix in suffixes), None)
        advice = f"use 'type: {kind}'" if kind else "correct the option 'path'"
        raise InvalidInput(f"{store.where()} holds no images ({seen}); {advice}")
    listing.notices += note_unread_formats(suffixes)
    if tables:
        listing.notices.append(
            f"{len(tables)} metadata files, such as {min(tables)!r}, are not read; convert them "
            f"to {METADATA[0]}"
        )
    if unread.count:
        listing.notices.append(
            f"{unread.count} files beside images, such as {unread.first!r}, are not read; an image "
            f"has one caption file, and its fields belong in {METADATA[0]}"
        )
    if strays.count and lacks_caption and not metadata:
        listing.notices.append(
            f"{strays.count} text files, such as {strays.first!r}, belong to no image; if they "
            f"are captions, put each beside its image, as a.{caption_suffixes[0]} for a.jpg"
        )
    return listing


class _CaptionFinder:
    """Pairs a.jpg with a.jpg.txt or a.txt, whatever the suffix's case or the accents' form."""

    def __init__(self, files: Files, suffixes: tuple[str, ...]) -> None:
        self._names, self._endings = files.names(), tuple(f".{suffix}" for suffix in suffixes)
        self._plain_names, self._numbers = NameTable(), array("q")
        self._is_read = bytearray()

    def consider(self, number: int, name: str) -> None:
        """Of files that are spelt alike, the plain spelling wins, or else the first in order."""
        if not name.lower().endswith(self._endings):
            return
        plain = unicodedata.normalize("NFC", f"{name.rpartition('.')[0]}.{suffix_of(name)}")
        if (place := self._plain_names.add(plain)) == len(self._numbers):
            self._numbers.append(number)
            self._is_read.append(name.lower().startswith(_NO_CAPTIONS))
            return
        rival = self._names[self._numbers[place]]
        if (name != plain, name) < (rival != plain, rival):
            self._numbers[place] = number

    def find(self, image: str) -> int | None:
        """The caption file's number among the folder's files."""
        if not self._numbers or (place := next(self._places(image), None)) is None:
            return None
        self._is_read[place] = True
        return self._numbers[place]

    def unread(self, images: Iterable[str]) -> Iterator[tuple[str, bool]]:
        """The files that `find` has not given, and whether each fits an image."""
        fits = bytearray(len(self._numbers))
        for image in () if all(self._is_read) else images:
            for place in self._places(image):
                fits[place] = True
        for place, number in enumerate(self._numbers):
            if not self._is_read[place]:
                yield self._names[number], bool(fits[place])

    def _places(self, image: str) -> Iterator[int]:
        image = unicodedata.normalize("NFC", image)
        for ending in self._endings:
            for stem in (image, image.rpartition(".")[0]):
                if (place := self._plain_names.find(stem + ending)) is not None:
                    yield place


def _directory(
    store: Store, path: str, files: Files, images: Iterable[int], finder: _CaptionFinder
) -> Directory:
    found = files.names()
    order = array("q", sorted(images, key=found.__getitem__))
    names, captions, keys = TextPacker(), TextPacker(), array("Q")
    for number in order:
        name, caption = found[number], ""
        state = f"{path}{name}\0{files.sizes[number]} {files.stamps[number]}"
        if (beside := finder.find(name)) is not None:
            caption = found[beside]
            if files.sizes[beside] > MAX_CAPTION_BYTES:
                raise too_long(store.where(path + caption))
            state += f"\0{caption}\0{files.sizes[beside]} {files.stamps[beside]}"
        names.add(name)
        captions.add(caption)
        keys.append(xxhash.xxh3_64_intdigest(state.encode("utf-8", "surrogateescape")))
    states = np.column_stack([files.sizes, files.stamps])[order]
    return Directory(path, names.texts(), captions.texts(), states, np.frombuffer(keys, np.uint64))
