"""Scans one shard: pairs its members by key, wherever in the file they lie."""

import collections
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchwell._errors import InvalidInput
from batchwell._wire.batch import Array
from batchwell_service.imaging.header import IMAGE_SUFFIXES, UNKNOWN, upright_size
from batchwell_service.index import TextPacker, pack_texts
from batchwell_service.options import DataLocation
from batchwell_service.sources.annotations import (
    MAX_CAPTION_BYTES,
    METADATA,
    UNREAD_METADATA,
    CaptionOptions,
    RecordPacker,
    check_caption_size,
    decode_caption,
    parse_record,
)
from batchwell_service.sources.files import MAX_FILE_BYTES
from batchwell_service.sources.image_set import suffix_of
from batchwell_service.sources.storage import Store
from batchwell_service.sources.tar.members import Member, members_of
from batchwell_service.text import decode_text

TEXTS = ("members", "captions", "records")
NUMBERS = ("spans", "sizes")


class TarOptions(CaptionOptions):
    path: DataLocation
    image_suffix: str | None = None


def scan_shard(store: Store, options: TarOptions, name: str, size: int) -> dict[str, Array]:
    """TEXTS and NUMBERS with a line for each sample, and one `summary` in JSON."""
    shard = _Shard(store.where(name), options)
    with store.open(name, size) as file:
        for member in members_of(file, size, shard.where):
            shard.add(member, functools.partial(member.read, file))
    return shard.arrays()


def _key(name: str) -> str:
    """WebDataset's: the name up to the first dot after its folder."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


class _Shard:
    def __init__(self, where: str, options: TarOptions) -> None:
        self.where, self._options = where, options
        chosen = options.image_suffix and options.image_suffix.lstrip(".").lower()
        self._image_endings = tuple(f".{each}" for each in ([chosen] if chosen else IMAGE_SUFFIXES))
        self._text_endings = tuple(f".{s}" for s in (*options.caption_suffixes, "json", "cls"))
        self._images: dict[str, tuple[int, ...]] = {}  # start, length, height, width
        self._texts: dict[str, bytes | int] = {}  # the size alone of one that is too long
        self._suffixes: collections.Counter[str] = collections.Counter()
        self._replaced = 0
        self._unread: str | None = None  # a metadata file

    def add(self, member: Member, read: Callable[[int], bytes]) -> None:
        name, suffix = member.name, suffix_of(member.name)
        self._suffixes[name[len(_key(name)) + 1 :].lower()] += 1
        if name.lower().endswith(self._image_endings):
            size = upright_size(read, member.size) if member.size <= MAX_FILE_BYTES else UNKNOWN
            self._replaced += name in self._images
            self._images[name] = (member.start, member.size, *size)
        elif name.lower().endswith(self._text_endings):
            text = read(member.size) if member.size <= MAX_CAPTION_BYTES else member.size
            self._texts[name[: -len(suffix)] + suffix] = text
        elif name.rpartition("/")[2] in (METADATA, *UNREAD_METADATA):
            self._unread = name

    def arrays(self) -> dict[str, Array]:
        names = list(self._samples())
        captions, records, packer = TextPacker(), TextPacker(), RecordPacker(self._options)
        for name in names:
            caption = self._beside(name, self._options.caption_suffixes)
            captions.add(decode_caption(*caption, self._options.encoding) if caption else "")
            record = self._record(name)
            records.add(packer.pack(record, f"{self.where}/{name}") if record else b"")
        numbers = np.array([self._images[name] for name in names], np.int64).reshape(-1, 4)
        keys = collections.Counter(_key(name) for name in names if not self._has_own_caption(name))
        summary = {
            "fields": sorted(packer.keys),
            "suffixes": dict(self._suffixes.most_common(8)),
            "further": len(self._images) - len(names),
            "replaced": self._replaced,
            "sharing": sum(count for count in keys.values() if count > 1),
            "folders": sorted({name.rpartition("/")[0] for name in names})[:2],
            "unread": self._unread,
            "has_text_ids": packer.has_text_ids,
        }
        return {
            "spans": numbers[:, :2],
            "sizes": numbers[:, 2:].astype(np.int32),
            **pack_texts("members", names),
            **captions.arrays("captions"),
            **records.arrays("records"),
            **pack_texts("summary", [json.dumps(summary)]),
        }

    def _samples(self) -> Iterator[str]:
        """Beside a.jpg, a.png and a.depth.png are parts of its sample, not further samples.

        But 1.5.jpg and 1.6.jpg are two, as is an image with a caption to itself.
        """
        main: dict[str, str] = {}
        for name in self._images:
            if (key := name.rpartition(".")[0]) == _key(name):
                main[key] = min(name, main.get(key, name), key=suffix_of)  # so JPEG before PNG
        for name in self._images:
            if main.get(_key(name), name) == name or self._has_own_caption(name):
                yield name

    def _has_own_caption(self, image: str) -> bool:
        stem, suffixes = image.rpartition(".")[0], self._options.caption_suffixes
        own = (image,) if stem == _key(image) else (image, stem)
        return any(f"{each}.{suffix}" in self._texts for each in own for suffix in suffixes)

    def _beside(self, image: str, suffixes: tuple[str, ...]) -> tuple[bytes, str] | None:
        """The text member that goes with an image, and its place."""
        for stem in (image, image.rpartition(".")[0], _key(image)):
            for suffix in suffixes:
                text, where = self._texts.get(f"{stem}.{suffix}"), f"{self.where}/{stem}.{suffix}"
                if isinstance(text, bytes):
                    return text, where
                check_caption_size(text or 0, where)
        return None

    def _record(self, image: str) -> dict[str, Any]:
        record, encoding = {}, self._options.encoding
        if found := self._beside(image, ("json",)):
            record = parse_record(decode_text(*found, encoding), found[1])
        if found := self._beside(image, ("cls",)):
            text = decode_text(*found, encoding)
            try:
                record["label"] = int(text)
            except ValueError:
                raise InvalidInput(
                    f"{found[1]} holds {text!r:.40}; write the class as a whole number"
                ) from None
        return record
