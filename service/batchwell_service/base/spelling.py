"""Spellings that a person takes for the same word or file name."""

import unicodedata


def composed(text: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", text)


def folded(name: str) -> str:
    """Windows and macOS also ignore a file name's case."""
    return composed(name).casefold()
