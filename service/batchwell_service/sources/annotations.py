"""Captions, labels and other fields that come with pictures, in folders and shards alike."""

import json
import math
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import pydantic

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.class_names import ClassNames
from batchwell_service.base.options import suggest
from batchwell_service.base.text import Encoding, decode_text
from batchwell_service.data.index import Index, Texts
from batchwell_service.data.items import CAPTION_FIELDS, NoLabel
from batchwell_service.sources.image_set import ImageSetOptions
from batchwell_service.sources.labels import (
    Labelling,
    Widen,
    by_value,
    class_name,
    distinct,
)

MAX_CAPTION_BYTES = 1 << 20
METADATA = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")  # by preference
UNREAD_METADATA = ("metadata.json", "metadata.jsonl.txt")
# Keys that a batch has already.
_TAKEN = {
    *("image", "index", "valid", "path", "folder", "shard", "label", "caption"),
    *("original_size", "crop_top_left", "target_size"),
}


class CaptionOptions(ImageSetOptions):
    encoding: Encoding = "utf-8"
    separator: str | None = pydantic.Field(None, min_length=1, max_length=1)
    caption_field: str | None = None
    label_field: str | None = None
    classes: ClassNames = None
    split: str | None = pydantic.Field(None, pattern=r"^[^/\\]+$", coerce_numbers_to_str=True)

    @property
    def caption_fields(self) -> tuple[str, ...]:
        """In order of preference."""
        return (self.caption_field,) if self.caption_field else CAPTION_FIELDS


class LayoutOptions(CaptionOptions):
    """Of sources whose pictures lie in folders."""

    caption_suffix: str | None = None
    all_images: bool = False

    @property
    def caption_suffixes(self) -> tuple[str, ...]:
        """In order of preference."""
        chosen = self.caption_suffix
        return (chosen.lstrip(".").lower(),) if chosen else ("txt", "caption")


def too_long(where: str) -> InvalidInput:
    return InvalidInput(f"{where} is over the limit of 1 MiB for text; shorten or move it")


def decode_caption(data: bytes, where: str, encoding: str) -> str:
    return tidy(decode_text(data, where, encoding))


def tidy(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        reason = f"{error.msg}, near {near!r}" if text.strip() else "it is empty"
    except (ValueError, RecursionError):
        reason = "too deep or too long"
    raise InvalidInput(f"{where} is not JSON ({reason}); correct it")


def parse_record(text: str, where: str) -> dict[str, Any]:
    if not isinstance(record := parse_json(text, where), dict):
        raise InvalidInput(f"{where} is not a JSON object; write it as {{...}}")
    return record


class RecordPacker:
    """Spells JSON objects one way, for the index, and learns which fields they have."""

    def __init__(self, options: CaptionOptions) -> None:
        self._caption_fields = options.caption_fields
        self.keys: set[str] = set()
        self.has_text_ids = False  # some `image_id` is no whole number

    def pack(self, record: dict[str, Any], where: str) -> bytes:
        field = next((key for key in self._caption_fields if not _is_gap(record.get(key))), None)
        packed: dict[str, Any] = {}
        label = _as_whole(record.get("label"))
        for key, value in record.items():
            is_gap = _is_gap(value) and (key == "label" or key in self._caption_fields)
            if key == "label" and label is not None:
                packed[key] = label
            elif key != field and not is_gap:
                packed[free_name(key, record)] = value
        image_id = record.get("image_id")
        self.has_text_ids |= not _is_gap(image_id) and _as_whole(image_id) is None
        if field:
            packed["caption"] = _as_caption(record[field], field, where)
        self.keys.update(packed)
        try:
            text = json.dumps(packed, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
            return text.encode()
        except UnicodeEncodeError:
            raise InvalidInput(f"{where} holds half of a \\u surrogate pair; remove it") from None


def free_name(key: str, record: Container[str]) -> str:
    name = key
    while name in _TAKEN or (name != key and name in record):
        name = f"metadata_{name}"
    return name


def _is_gap(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _as_whole(value: Any) -> int | None:
    """pandas writes a column of whole numbers as 3.0 and NaN once it has a gap."""
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return int(value) if is_whole and abs(value) < 2**63 else None


def _as_caption(value: Any, field: str, where: str) -> str:
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        return "\n".join(map(tidy, value))
    if isinstance(value, dict | list | bool):
        raise InvalidInput(
            f"{where}: {field!r} is not text; name the caption's field in the option "
            "'caption_field'"
        )
    return tidy(str(value))


def describe_fields(keys: Iterable[str], has_files: bool, options: LayoutOptions) -> list[str]:
    """The fields of every item, given those of the records and whether any has a caption file."""
    found = sorted(keys)
    if options.caption_field and "caption" not in found:
        raise InvalidInput(
            f"no image has the field {options.caption_field!r} (found: "
            f"{', '.join(found[:20]) or 'none'}); correct the option 'caption_field'"
        )
    if options.caption_suffix and not has_files:
        raise InvalidInput(
            f"no image has a .{options.caption_suffixes[0]} file; correct the option "
            "'caption_suffix'"
        )
    return sorted({*found, "caption"}) if has_files else found


def label_by_records(
    records: Texts, fields: list[str], options: CaptionOptions, widen: Widen
) -> tuple[Labelling | None, list[str]]:
    """None if they hold no classes."""
    chosen = options.label_field
    keys = [free_name(chosen, ())] if chosen and chosen != "label" else ["label", "metadata_label"]
    if not set(keys) & set(fields):
        if chosen:
            raise InvalidInput(
                f"no image has the field {chosen!r}; for 'label_field', {suggest(chosen, fields)}"
            )
        return None, []
    found = (json.loads(record or "{}") for record in records)
    names, codes = distinct(class_name(each.get(keys[0], each.get(keys[-1]))) for each in found)
    if "" not in names:
        return by_value(names, codes, options.classes, widen), []
    return None, note_no_classes(chosen)


def note_no_classes(label_field: str | None, name: str = "label") -> list[str]:
    if label_field:
        raise InvalidInput(
            f"{label_field!r} holds values that are neither names nor whole numbers; remove "
            "'label_field', and read that field from the batch"
        )
    return [
        f"{name!r} holds values that are neither names nor whole numbers, so it sets no label and "
        f"arrives as {free_name(name, ())!r}"
    ]


def has_text(arrays: dict[str, Array], name: str) -> Array:
    return np.diff(arrays[f"{name}.starts"]) > 0


def note_annotations(arrays: dict[str, Array], fields: list[str], holder: str | None) -> list[str]:
    """What is odd about captions. `holder` names where records came from, if any did."""
    notices = []
    if "caption" in fields:
        records, without_file = Texts(arrays, "records"), ~has_text(arrays, "captions")
        bare = sum(
            not json.loads(records[item] or "{}").get("caption")
            for item in map(int, np.flatnonzero(without_file))
        )
        if bare:
            notices.append(f"{bare} of {len(records)} images have no caption; theirs is empty")
        if rivals := _count_rival_captions(arrays):
            notices.append(
                f"{rivals} images have one caption in a file and another in {holder}; the file's "
                "is used, unless the option 'caption_field' names the field"
            )
    elif holder and not {"label", "metadata_label"} & set(fields):
        notices.append(
            f"there is no caption field in {holder} (found: {', '.join(fields[:20]) or 'none'}); "
            "if one holds captions, name it in the option 'caption_field'"
        )
    return notices


def _count_rival_captions(arrays: dict[str, Array]) -> int:
    captions, records = Texts(arrays, "captions"), Texts(arrays, "records")
    with_both = np.flatnonzero(has_text(arrays, "captions") & has_text(arrays, "records"))
    return sum(
        json.loads(records[item]).get("caption") not in (None, "", captions[item])
        for item in map(int, with_both)
    )


def _sendable_integer(digits: str) -> int | str:
    number = int(digits)
    return number if -(2**63) <= number < 2**64 else digits


_RECORD_DECODER = json.JSONDecoder(parse_int=_sendable_integer)


class Annotations:
    """Reads the index's texts `captions` and `records`, and its facts about them."""

    def __init__(self, index: Index, options: CaptionOptions) -> None:
        self._captions = Texts(index.arrays, "captions")
        self._records = Texts(index.arrays, "records")
        self._fields: list[str] = index.facts["fields"]
        self._has_text_ids: bool = index.facts["has_text_ids"]
        self._prefers_field = options.caption_field is not None

    def __getitem__(self, item: int) -> dict[str, Any]:
        if not self._fields:
            return {}
        record = _RECORD_DECODER.decode(self._records[item] or "{}")
        fields = {key: record.get(key) for key in self._fields}
        if fields.get("metadata_label", 0) is None:
            fields["metadata_label"] = record.get("label")
        if "label" in fields:
            fields["label"] = NoLabel()  # the source has numbered them, if they are classes
        if "image_id" in fields:
            fields["image_id"] = self._image_id(fields["image_id"])
        if "caption" in fields:
            choices = (self._captions[item], fields["caption"])
            first, second = choices[::-1] if self._prefers_field else choices
            fields["caption"] = first or second or ""
        return fields

    def _image_id(self, value: Any) -> int | str | None:
        """Of one type in the whole set, since a batch stacks numbers and lists text."""
        if self._has_text_ids:
            return None if _is_gap(value) else str(value)
        return -1 if _is_gap(value) else int(value)
