"""Picture formats that are recognised by their suffix, and not read."""

from collections.abc import Mapping

from batchwell_service.sources.image_set import list_suffixes

UNREAD_FORMATS = ("heic", "heif", "jxl", "psd", "exr", "tga", "svg", "dng", "cr2", "nef", "arw")


def note_unread_formats(suffixes: Mapping[str, int]) -> list[str]:
    if not (unread := {each: suffixes[each] for each in UNREAD_FORMATS if each in suffixes}):
        return []
    return [
        f"files of formats that are not read were left out ({list_suffixes(unread)}); "
        "convert them to JPEG or PNG"
    ]
