"""Parses a COCO file into the few fields that are used."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from batchwell._errors import InvalidInput
from batchwell_service.text import read_text

Id = int | float | str


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    id: Id | None = None
    category_id: Id | None = None
    # These two are most of the file, so they stay text until they are needed.
    keypoints: msgspec.Raw = msgspec.Raw(b"[]")
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")
    bbox: list[float] | None = None
    area: float | None = None
    iscrowd: bool | None = None


class Category(msgspec.Struct):
    id: Id
    name: str | int = ""
    keypoints: list[str | int] | None = None


class CocoFile(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] = []
    categories: list[Category] = []


def plain_id(value: Id | None) -> Id | None:
    """7, 7.0 and "7" are the same id."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}", value):
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_coco_file(path: Path) -> CocoFile:
    text = read_text(path)
    try:
        return _decode(text, path)
    except msgspec.DecodeError:
        # Python writes NaN, which is not JSON. Its own parser also finds an error's line.
        return _decode(json.dumps(_parse_leniently(text, path)), path)


def _decode(text: str, path: Path) -> CocoFile:
    try:
        return msgspec.json.decode(text, type=CocoFile, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise InvalidInput(
            f"{path} is not a COCO annotation file: {error}; "
            "mend it, or correct the option 'annotations'"
        ) from None


def _parse_leniently(text: str, path: Path) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise InvalidInput(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}); "
            "mend it, or correct the option 'annotations'"
        ) from None
