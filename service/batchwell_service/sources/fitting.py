"""Tells whether an index that another machine made describes the files that this one sees."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwell.wire.errors import Changed
from batchwell_service.data.index import Scan
from batchwell_service.data.storage import MISSING, Location
from batchwell_service.sources.base import DIGESTS, Source
from batchwell_service.sources.checksums import BYTES, checksum_of
from batchwell_service.sources.files import FileTable, pack_stamps

_FILES_TRIED = 256


def copied_tables(stored: Scan, roots: Mapping[str, Location]) -> dict[str, FileTable]:
    """Those whose files all have other times here. Raises Changed if some files differ."""
    copied = {}
    for name, root in roots.items():
        table = FileTable(stored, name, root, is_patient=True)
        present = np.flatnonzero(table.sizes != MISSING)
        spread = np.linspace(0, len(present) - 1, min(len(present), _FILES_TRIED))
        numbers = present[spread.round().astype(int)]
        is_moved = table.stamps_now(numbers) != table.stamps[numbers]
        if is_moved.any() and not is_moved.all():
            raise Changed(f"{table.where(int(numbers[is_moved.argmax()]))} has changed")
        if is_moved.any():
            copied[name] = table
    return copied


def fit(source: type[Source], options: Any, stored: Scan, copied: Mapping[str, FileTable]) -> None:
    """Gives it the copies' times. Raises Changed unless the checksum of the bytes is the same.

    Files that are the very ones that were scanned are not read for that.
    """
    for name, table in copied.items():
        stored.arrays |= pack_stamps(name, table.stamps_now())
    try:
        parts = source.checksum_parts(options, stored)
        is_same = (
            not parts or checksum_of(parts.digests(stored[DIGESTS])) == stored.checksums[BYTES]
        )
        for name in copied.keys() & stored.facts.keys():  # one with a checksum of its own
            own = FileTable(stored, name, copied[name].root, is_patient=True)
            is_same &= own.parts().checksum() == stored.facts[name]
    except Changed as error:
        raise Changed(str(error).partition(" since it was scanned")[0]) from None
    if not is_same:
        raise Changed("the files hold other bytes")
