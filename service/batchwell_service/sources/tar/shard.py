"""Scans one shard: pairs its members by key, wherever in the file they lie."""

import collections
import contextlib
import functools
import json
import re
import tarfile
from array import array
from collections.abc import Callable, Collection
from typing import Any, Literal

import numpy as np
import xxhash

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import DataLocation
from batchwell_service.base.text import decode_text
from batchwell_service.data.imaging.header import IMAGE_SUFFIXES
from batchwell_service.data.index import LOCAL, TextPacker, pack_texts
from batchwell_service.data.storage import Store
from batchwell_service.sources.annotations import (
    MAX_CAPTION_BYTES,
    METADATA,
    UNREAD_METADATA,
    LayoutOptions,
    RecordPacker,
    decode_caption,
    parse_json,
    parse_record,
    too_long,
)
from batchwell_service.sources.formats import UNREAD_FORMATS, has_image_suffix, suffix_of
from batchwell_service.sources.heads import read_head
from batchwell_service.sources.tar.members import Member, members_of
from batchwell_service.sources.tar.pairing import Pairing, Text, sample_key
from batchwell_service.sources.tar.skipping import SkippingFile

SUFFIXES = ("tar", "tgz")
TEXTS = ("members", "captions", "records")
NUMBERS = ("spans", "sizes", "heads")
# For each shard, where its texts lie, as int64 starts and lengths, and then a hash of them all.
TEXT_SPANS = f"{LOCAL}text_spans"
_WHOLE_NUMBER = re.compile(r"\s*([+-]?\d{1,18})(\.0*)?\s*")  # 3.0 is how pandas writes it


class TarOptions(LayoutOptions):
    path: DataLocation
    image_suffix: str | None = None
    layout: Literal["classes"] | None = None


def scan_shard(store: Store, options: TarOptions, name: str, size: int) -> dict[str, Array]:
    """TEXTS and NUMBERS with a line for each sample, one `summary` in JSON, and TEXT_SPANS."""
    shard = _Shard(store.where(name), options)
    with store.open(name, size, not store.is_remote) as opened:
        file: Any = SkippingFile(opened) if store.is_remote else opened
        for member in members_of(file, size, shard.where):
            shard.add(member, functools.partial(member.read, file))
    return shard.arrays()


def _tally(names: Collection[str]) -> tuple[int, str | None]:
    return len(names), min(names, default=None)


class _Shard:
    def __init__(self, where: str, options: TarOptions) -> None:
        self.where, self._options = where, options
        chosen = options.image_suffix and options.image_suffix.lstrip(".").lower()
        self._image_endings = tuple(f".{each}" for each in ([chosen] if chosen else IMAGE_SUFFIXES))
        self._text_kinds = (*options.caption_suffixes, "json", "cls")
        self._images: dict[str, tuple[int, ...]] = {}  # start, length, height, width, head's hash
        self._other_pictures: list[str] = []  # left out by `image_suffix`, or for their format
        self._texts: dict[Text, bytes | int] = {}  # the size alone of one that is too long
        self._suffixes: collections.Counter[str] = collections.Counter()
        self._unread: str | None = None  # a metadata file
        self._other_kinds: list[str] = []
        self._outranked: set[Text] = set()  # by another text of some row
        self._chosen: set[Text] = set()
        self._overruled: list[str] = []  # the .cls members that replace a .json member's label
        self._has_rival_labels = False
        self._text_spans, self._text_hash = array("q"), xxhash.xxh3_64()

    def add(self, member: Member, read: Callable[[int], bytes]) -> None:
        name, lower = member.name, member.name.lower()
        self._suffixes[name[len(sample_key(name)) + 1 :].lower()] += 1
        is_read = lower.endswith((*self._image_endings, *(f".{k}" for k in self._text_kinds)))
        if is_read and member.link is not None:
            raise InvalidInput(
                f"{self.where} holds {name!r} as a link to {member.link!r}, which is no file in "
                "it; pack it again with --dereference"
            )
        if lower.endswith(self._image_endings):
            found = (member.start, member.size, *read_head(read, member.size))
            if self._images.get(name, found)[1:] != found[1:]:
                raise InvalidInput(
                    f"{self.where} holds two different images named {name!r}; pack it again, "
                    "with a key of its own for each sample"
                )
            self._images[name] = found
        elif kind := next((k for k in self._text_kinds if lower.endswith(f".{k}")), None):
            text = read(member.size) if member.size <= MAX_CAPTION_BYTES else member.size
            self._texts[Text(name[: -len(kind) - 1], kind)] = text
            if isinstance(text, bytes):  # with a byte of its padding, which a longer one would fill
                padded = text + b"\0" * bool(len(text) % tarfile.BLOCKSIZE)
                self._text_spans.extend((member.start, len(padded)))
                self._text_hash.update(padded)
        elif has_image_suffix(name) or suffix_of(name) in UNREAD_FORMATS:
            self._other_pictures.append(name)
        elif name.rpartition("/")[2] in (*METADATA, *UNREAD_METADATA):
            self._unread = name
        else:
            self._other_kinds.append(name)

    def arrays(self) -> dict[str, Array]:
        options = self._options
        pairing = Pairing(self._images, self._other_pictures, self._texts, self._fields_in)
        if not options.image_suffix and (parts := pairing.parts_of_one_sample()):
            endings = [name[len(sample_key(name)) + 1 :] for name in parts]
            raise InvalidInput(
                f"in {self.where}, {parts[0]!r} and {parts[1]!r} look like parts of one sample; "
                f"choose one with the option 'image_suffix', such as {endings[0]!r}, or set it to "
                f"{suffix_of(parts[0])!r} to make a row of each such image"
            )
        names, unused = pairing.rows, set(self._texts)
        captions, records, packer = TextPacker(), TextPacker(), RecordPacker(options)
        for name in names:
            texts = pairing.texts_of(name)
            unused.difference_update(text for _, text in texts)
            caption = self._nearest(texts, options.caption_suffixes)
            captions.add(decode_caption(*caption, options.encoding) if caption else "")
            record = self._record(texts)
            records.add(packer.pack(record, f"{self.where}/{name}") if record else b"")
        numbers = np.array([self._images[name] for name in names], np.int64).reshape(-1, 5)
        further = self._images.keys() - set(names)
        summary = {
            "fields": sorted(packer.keys),
            "suffixes": dict(self._suffixes.most_common(8)),
            "other_pictures": collections.Counter(map(suffix_of, self._other_pictures)),
            "further": _tally(further),
            "unused": _tally([".".join(text) for text in unused]),
            "other_kinds": _tally(self._other_kinds),
            "outranked": _tally([".".join(text) for text in self._outranked - self._chosen]),
            "overruled": _tally(self._overruled),
            "sharing": sum(map(len, pairing.sharing())),
            "unread": self._unread,
            "has_rival_labels": self._has_rival_labels,
            "has_text_ids": packer.has_text_ids,
        }
        return {
            "spans": numbers[:, :2],
            "sizes": numbers[:, 2:4].astype(np.int32),
            "heads": numbers[:, 4].astype(np.uint32),
            **pack_texts("members", names),
            **captions.arrays("captions"),
            **records.arrays("records"),
            **pack_texts("summary", [json.dumps(summary)]),
            **pack_texts(TEXT_SPANS, [self._text_spans.tobytes() + self._text_hash.digest()]),
        }

    def _fields_in(self, role: str, text: Text) -> set[str]:
        options, fields = self._options, [role]
        if text.kind == "json":
            with contextlib.suppress(InvalidInput):  # it matters only if the picture is a row
                content, where = self._content(text)
                fields = list(parse_record(decode_text(content, where, options.encoding), where))
        elif not role or text.kind == "cls":
            return {"label" if text.kind == "cls" else "caption"}
        return {"caption" if field in options.caption_fields else field for field in fields}

    def _content(self, text: Text) -> tuple[bytes, str]:
        """And its place, for messages."""
        content, where = self._texts[text], f"{self.where}/{text.stem}.{text.kind}"
        if isinstance(content, int):
            raise too_long(where)
        return content, where

    def _nearest(
        self, texts: list[tuple[str, Text]], kinds: tuple[str, ...]
    ) -> tuple[bytes, str] | None:
        """Of the texts that have no role."""
        found = [text for role, text in texts if not role and text.kind in kinds]
        found.sort(key=lambda text: (-len(text.stem), kinds.index(text.kind)))
        self._chosen.update(found[:1])
        self._outranked.update(found[1:])
        return self._content(found[0]) if found else None

    def _record(self, texts: list[tuple[str, Text]]) -> dict[str, Any]:
        record, encoding = {}, self._options.encoding
        if found := self._nearest(texts, ("json",)):
            record = parse_record(decode_text(*found, encoding), found[1])
        if found := self._nearest(texts, ("cls",)):
            label = self._label(*found)
            if record.get("label") not in (None, label, str(label)):
                self._overruled.append(found[1].removeprefix(f"{self.where}/"))
            record["label"] = label
        labels = sum(text.kind == "cls" for _, text in texts)
        for role, text in texts:
            if not role:
                continue
            content, where = self._content(text)
            if text.kind == "json":
                value = parse_json(decode_text(content, where, encoding), where)
                fields = value if isinstance(value, dict) else {role: value}
            elif text.kind == "cls":
                fields = {"label" if labels == 1 else role: self._label(content, where)}
            else:
                fields = {role: decode_caption(content, where, encoding)}
            for key, value in fields.items():
                while record.setdefault(key, value) != value and record[key] is not value:
                    key = f"{role}_{key}"
        self._has_rival_labels |= labels > 1 and "label" not in record
        return record

    def _label(self, content: bytes, where: str) -> int:
        text = decode_text(content, where, self._options.encoding)
        if not (whole := _WHOLE_NUMBER.fullmatch(text)):
            raise InvalidInput(f"{where} holds {text!r:.40}; write the class as a whole number")
        return int(whole[1])
