"""Parses a COCO file into the few fields that are used."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.text import read_text

Id = int | float | str
T = TypeVar("T")
_NOTHING = msgspec.Raw(b"[]")
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    id: Id | None = None
    category_id: Id | None = None
    # These are most of the file, so they stay text until they are needed.
    keypoints: msgspec.Raw = _NOTHING
    segmentation: msgspec.Raw = _NOTHING
    foot_kpts: msgspec.Raw = _NOTHING
    face_kpts: msgspec.Raw = _NOTHING
    lefthand_kpts: msgspec.Raw = _NOTHING
    righthand_kpts: msgspec.Raw = _NOTHING
    attributes: msgspec.Raw = _NOTHING
    bbox: list[float | None] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    num_keypoints: float | None = None
    caption: Any = None


class Category(msgspec.Struct):
    id: Id
    name: str | int | None = ""
    keypoints: list[str | int] | None = None
    skeleton: Any = None


class CocoFile(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] = []
    categories: list[Category] = []


def plain_id(value: Id | None) -> Id | None:
    """7, 7.0 and "7" are the same id."""
    if type(value) is int:
        return value
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}", value):
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_json(path: Path, layout: type[T], kind: str, option: str, encoding: str) -> T:
    text, advice = read_text(path, encoding), f"mend it, or correct the option {option!r}"
    try:
        try:
            return msgspec.json.decode(text, type=layout, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return msgspec.json.decode(_as_strict_json(text), type=layout, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(f"{path} is not a {kind} file: {error}; {advice}") from None
    except json.JSONDecodeError as error:
        raise InvalidInput(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}); "
            f"{advice}"
        ) from None


def _as_strict_json(text: str) -> str:
    """Python writes NaN, and people type comments and a comma after the last item."""

    def blank(match: re.Match[str]) -> str:  # so that an error keeps its line and column
        return match[1] or re.sub(r".", " ", match[0])

    try:
        content = json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        if not text[error.pos :].startswith(("/", "]", "}", ",")):
            raise
        plain = _LAST_COMMA.sub(blank, _COMMENT.sub(blank, text))
        content = json.loads(plain, parse_constant=lambda _: None)
    return json.dumps(content)
