"""Finds files that look as if they held captions, for a source that has found none."""

import contextlib
import re
from collections.abc import Iterable

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.storage import Location, above, open_store

_SUFFIX = re.compile(r"\.(txt|caption|cap|tags|csv|tsv|jsonl?|parquet|xlsx|xml|token)$")
_TELLING = re.compile(r"caption|prompt|meta|descri|token|tags")
_OTHER_TEXTS = ("readme", "license", "licence", "requirements")


def may_hold_captions(name: str) -> bool:
    return bool(_SUFFIX.search(name.lower())) and not name.lower().startswith(_OTHER_TEXTS)


def lookalikes_near(folders: Iterable[Location]) -> list[str]:
    """Any in these folders, and those with a telling name in the folders above them."""
    found: list[str] = []
    for folder in folders:
        for place in filter(None, (folder, above(folder)[0])):
            with contextlib.suppress(OSError, InvalidInput), open_store(place) as store:
                inner, files = store.children() if store.can_list else ([], [])
                names = [*filter(may_hold_captions, files)]
                if place is not folder:
                    names = [name for name in (*names, *inner) if _TELLING.search(name.lower())]
                found += map(store.where, names)
    return found
