"""Reads text files as editors save them."""

import codecs
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from batchwell._errors import InvalidInput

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
    marked = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    codec, advice = marked or encoding or "utf-8", "save the file as UTF-8"
    title = codec.removesuffix("-sig").upper()
    if encoding and not marked:
        advice += ", or set the option 'encoding', such as to cp1252 or utf-16-le"
    if b"\0" in data[:64] and not title.startswith(("UTF-16", "UTF-32")):
        raise InvalidInput(f"{where} is not {title} text; {advice}")
    try:
        return data.decode(codec)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(codec, "replace")
        line, byte = before.count("\n") + 1, error.object[error.start]
        raise InvalidInput(
            f"{where}, line {line}: byte 0x{byte:02x} is not {title}; {advice}"
        ) from None
