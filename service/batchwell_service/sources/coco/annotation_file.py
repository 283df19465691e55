"""Parses a COCO file into the few fields that are used."""

import contextlib
import json
import re
from array import array as typed_array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.text import read_text, read_utf8
from batchwell_service.data.spilled import SpilledTexts
from batchwell_service.sources.coco.annotations import Annotation, Annotations, Id

T = TypeVar("T")
_PIECE_BYTES = 1 << 18
_FIRST_KEY = re.compile(rb'\[\s*\{\s*("\w+")')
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


class _Layout(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] = []
    categories: list[Category] = []


class _Outline(msgspec.Struct):
    images: msgspec.Raw
    annotations: msgspec.Raw = msgspec.Raw(b"[]")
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
        return _read_leanly(path, encoding)
    # It was typed by hand, or it has a fault, and only the whole can tell where the first is.
    whole = read_json(path, _Layout, "COCO annotation", "annotations", encoding)
    annotations = Annotations(whole.annotations, len(whole.annotations))
    return CocoFile(whole.images, annotations, whole.categories)


def _read_leanly(path: Path, encoding: str) -> CocoFile:
    """The file's text is put aside before it is parsed, and few annotations are objects at once."""
    found = _decoded(data := read_utf8(path, encoding), _Outline)
    most, categories = data.count(b"{"), found.categories
    images, annotations = _put_aside(found.images), _put_aside(found.annotations)
    del found, data
    listed = list(_items(images, list[Image]))
    return CocoFile(listed, Annotations(_items(annotations, list[Annotation]), most), categories)


def _put_aside(text: msgspec.Raw) -> Iterator[bytes]:
    pieces = SpilledTexts()
    with memoryview(text) as view:
        starts = range(0, len(view), _PIECE_BYTES)
        for start in starts:
            pieces.extend([bytes(view[start : start + _PIECE_BYTES])])
    return map(pieces.__getitem__, range(len(starts)))


def _items(pieces: Iterator[bytes], layout: type[list[T]]) -> Iterator[T]:
    """Of a list of objects. Its beginning is valid JSON only if it is cut between two of them."""
    decode, text = msgspec.json.Decoder(layout, strict=False).decode, bytearray(next(pieces))
    key, least = _FIRST_KEY.match(text), 0
    gap = re.compile(rb"\}\s*,(?=\s*\{\s*%s)" % re.escape(bytes(key[1]) if key else b""))
    for piece in pieces:
        if len(text) >= least and (cut := gap.search(piece)):
            try:
                yield from decode(b"".join([text, piece[: cut.start()], b"}]"]))
                text, piece, least = bytearray(b"["), piece[cut.end() :], 0
            except msgspec.DecodeError:  # a real fault comes up again at the end
                least = 2 * len(text)
        text += piece
    yield from decode(text)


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
