"""Parses a COCO file into the few fields that are used."""

import contextlib
import json
import re
from array import array as typed_array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.text import read_text, read_utf8
from batchwell_service.sources.coco.annotations import Annotation, Annotations, Id

T = TypeVar("T")
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_NEXT_CONSTANT = re.compile(rf'(?:[^"NI-]++|{_STRING}|-(?!I))*+(NaN|-?Infinity)'.encode())


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class Category(msgspec.Struct):
    id: Id
    name: str | int | None = ""
    keypoints: list[str | int] | None = None
    skeleton: Any = None


class _Layout(msgspec.Struct, Generic[T]):
    images: list[Image]
    annotations: list[T] = []
    categories: list[Category] = []


class CocoFile(NamedTuple):
    images: list[Image]
    annotations: Annotations
    categories: list[Category]


def plain_id(value: Id | None) -> Id | None:
    """7, 7.0 and "7" are the same id."""
    if type(value) is int:
        return value
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}", value):
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_coco(path: Path, encoding: str) -> CocoFile:
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        return _read_leanly(read_utf8(path, encoding))
    # It was typed by hand, or it has a fault, and only the whole can tell where the first is.
    whole = read_json(path, _Layout[Annotation], "COCO annotation", "annotations", encoding)
    annotations = Annotations(whole.annotations, len(whole.annotations))
    return CocoFile(whole.images, annotations, whole.categories)


def _read_leanly(data: bytearray) -> CocoFile:
    """Only a few annotations are objects at a time, and the file's text is not kept."""
    found = _decoded(data, _Layout[msgspec.Raw])
    count, decode = len(found.annotations), msgspec.json.Decoder(Annotation, strict=False).decode
    annotations = Annotations(map(decode, _emptied(found.annotations)), count)
    return CocoFile(found.images, annotations, found.categories)


def _emptied(values: list[T]) -> Iterator[T]:
    values.reverse()
    while values:
        yield values.pop()


def _decoded(data: bytearray, layout: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=layout, strict=False)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        _write_null_for_constants(data)
        return msgspec.json.decode(data, type=layout, strict=False)


def _write_null_for_constants(data: bytearray) -> None:
    """Python writes NaN and Infinity, also into files that are too large to copy."""
    nans, end = typed_array("q"), 0
    while match := _NEXT_CONSTANT.match(data, end):
        start, end = match.span(1)
        if end - start == len("NaN"):
            nans.append(start)
        else:
            data[start:end] = b"null".ljust(end - start)
    end = len(data)
    data += bytes(len(nans))
    with memoryview(data) as view:
        for before in reversed(range(len(nans))):  # each moves what follows it by a byte
            start = nans[before]
            view[start + before + 4 : end + before + 1] = view[start + 3 : end]
            view[start + before : start + before + 4] = b"null"
            end = start


def read_json(path: Path, layout: type[T], kind: str, option: str, encoding: str) -> T:
    advice = f"mend it, or correct the option {option!r}"
    try:
        try:
            return _decoded(read_utf8(path, encoding), layout)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            text = read_text(path, encoding)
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
