"""Tells files' formats by their suffixes."""

from collections.abc import Mapping

from batchwell_service.data.imaging.header import IMAGE_SUFFIXES

UNREAD_FORMATS = ("heic", "heif", "jxl", "psd", "exr", "tga", "svg", "dng", "cr2", "nef", "arw")


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def list_suffixes(counts: dict[str, int]) -> str:
    commonest = sorted(counts, key=lambda suffix: (-counts[suffix], suffix))[:8]
    return ", ".join(f"{counts[s]} {f'.{s}' if s else 'without a suffix'}" for s in commonest)


def has_image_suffix(name: str) -> bool:
    return suffix_of(name) in IMAGE_SUFFIXES


def without_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def note_unread_formats(suffixes: Mapping[str, int]) -> list[str]:
    if not (unread := {each: suffixes[each] for each in UNREAD_FORMATS if each in suffixes}):
        return []
    return [
        f"files of formats that are not read were left out ({list_suffixes(unread)}); "
        "convert them to JPEG or PNG"
    ]
