"""Keeps a file's name, or any other text of a user's, from steering a terminal."""

import re

# Control codes, line and paragraph separators, overrides of writing direction, undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str) -> str:
    """Spells out whatever a terminal would obey."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def safe_lines(text: str) -> str:
    """Like one_line, but keeps line breaks, for a message that may hold a traceback."""
    return "\n".join(map(one_line, text.split("\n")))


def printable(text: str) -> str:
    """File names need not be valid UTF-8, but messages must."""
    return text.encode(errors="backslashreplace").decode()[:20_000]
