"""Reads text files as editors save them."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import AfterValidator

from batchwell._errors import InvalidInput

_HEAD_BYTES = 64
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _known(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("it should name a text encoding, such as utf-8 or cp1252") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_known)]  # the type of an `encoding` option


def read_text(path: Path, encoding: str | None = None) -> str:
    """See `decode_text`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}; check the path") from None
    return decode_text(data, str(path), encoding)


def decode_text(data: bytes, where: str, encoding: str | None = None) -> str:
    """What a byte order mark says, else `encoding`, else UTF-8. Nothing is guessed.

    A caller with an `encoding` option passes its value, and errors then name the option.
    """
    codec, advice = _choose_codec(data[:_HEAD_BYTES], where, encoding)
    try:
        return data.decode(codec)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(codec, "replace")
        line, byte = before.count("\n") + 1, error.object[error.start]
        raise InvalidInput(f"{where}, line {line}: byte 0x{byte:02x} {advice}") from None


def read_lines(file: BinaryIO, where: str, encoding: str | None = None) -> Iterator[str]:
    """As `decode_text`, but never all in memory. Lines end at LF, CRLF or CR. Closes `file`."""
    with file:
        codec, advice = _choose_codec(file.read(_HEAD_BYTES), where, encoding)
        file.seek(0)
        with io.TextIOWrapper(file, codec) as lines:
            try:
                yield from lines
            except UnicodeError:
                file.seek(0)
                decode_text(file.read(), where, encoding)  # which finds the line
                raise InvalidInput(f"{where} {advice}") from None


def _choose_codec(head: bytes, where: str, encoding: str | None) -> tuple[str, str]:
    """The codec, and what to say of bytes that don't fit it."""
    marked = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    codec = marked or encoding or "utf-8"
    title = codec.removesuffix("-sig").upper()
    advice = f"is not {title}; save the file as UTF-8"
    if encoding and not marked:
        advice += ", or set the option 'encoding', such as to cp1252 or utf-16-le"
    if b"\0" in head and not title.startswith(("UTF-16", "UTF-32")):
        raise InvalidInput(f"{where} {advice.replace(';', ' text;', 1)}")
    return codec, advice
