"""Reads text files as editors save them."""

import codecs
from pathlib import Path

from batchwell._errors import InvalidInput

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """UTF-8, or what a byte order mark says. Nothing is guessed."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}; check the path") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        if encoding == "utf-8-sig" and b"\0" in data[:4]:
            raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8")
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInput(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not "
            f"{encoding.removesuffix('-sig').upper()}; save the file as UTF-8"
        ) from None
