"""Reads text files. A byte order mark names the encoding, else the caller does. None is guessed."""

import codecs
import contextlib
import functools
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import webencodings
from pydantic import AfterValidator

from batchwell.wire.errors import InvalidInput

_HEAD_CHARACTERS = 64
_READ_AT_ONCE = 1 << 18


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


def read_utf8(path: Path, encoding: str | None = None) -> bytearray:
    """`read_text` as UTF-8, with no more memory than that takes."""
    data = bytearray()
    with contextlib.suppress(OSError, UnicodeError), path.open("rb") as file:
        parts = iter(functools.partial(file.read, _READ_AT_ONCE), b"")
        for text in webencodings.iter_decode(parts, _codec(encoding), "strict")[0]:
            data += text.encode()
        if b"\0" not in data[: 4 * _HEAD_CHARACTERS]:
            return data
    return bytearray(read_text(path, encoding).encode())  # which says what is wrong


def decode_text(data: bytes, where: str, encoding: str | None = None) -> str:
    """A caller with an `encoding` option passes its value, and errors then name the option."""
    try:
        text, _ = webencodings.decode(data, _codec(encoding), "strict")
    except UnicodeDecodeError as error:
        before, _ = webencodings.decode(
            data[: len(data) - len(error.object) + error.start], _codec(encoding)
        )
        line, byte = before.count("\n") + 1, error.object[error.start]
        raise _misfit(f"{where}, line {line}: byte 0x{byte:02x}", encoding) from None
    if "\0" in text[:_HEAD_CHARACTERS]:  # a binary file, or wide characters read as narrow ones
        raise _misfit(where, encoding)
    return text


def read_lines(file: BinaryIO, where: str, encoding: str | None = None) -> Iterator[str]:
    """As `decode_text`, but never all in memory. Lines end at LF, CRLF or CR. Closes `file`."""
    with file:
        head, found = webencodings.decode(file.read(_HEAD_CHARACTERS), _codec(encoding))
        if "\0" in head:
            raise _misfit(where, encoding)
        file.seek(0)
        with io.TextIOWrapper(file, found.codec_info.name) as lines:
            try:
                yield next(lines, "").removeprefix("\ufeff")
                yield from lines
            except UnicodeError:
                file.seek(0)
                decode_text(file.read(), where, encoding)  # which finds the line
                raise _misfit(where, encoding) from None


def _codec(name: str | None) -> webencodings.Encoding:
    """By Python's names, since the web's own take latin-1 for cp1252."""
    return webencodings.Encoding(name or "utf-8", codecs.lookup(name or "utf-8"))


def _misfit(what: str, encoding: str | None) -> InvalidInput:
    advice = ", or set the option 'encoding', such as to cp1252 or utf-16-le" if encoding else ""
    title = (encoding or "utf-8").upper()
    return InvalidInput(f"{what} is not {title} text; save the file as UTF-8{advice}")
