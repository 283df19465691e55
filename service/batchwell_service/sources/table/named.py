"""Finds the picture files that a table names."""

import collections
import functools
import os
import posixpath
from collections.abc import Iterable

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.spelling import folded
from batchwell_service.data.index import Index
from batchwell_service.data.index_cache import current_journal
from batchwell_service.data.journal import key_of
from batchwell_service.data.scan_processes import Work, for_each_file
from batchwell_service.data.scanning import with_progress
from batchwell_service.data.storage import MISSING, Entry, Store
from batchwell_service.sources.files import states_of
from batchwell_service.sources.formats import has_image_suffix
from batchwell_service.sources.heads import HEAD, KEYS, earlier_heads, read_file_head


def relative_name(store: Store, folder: str, written: str) -> str:
    """`folder` is where the names start, below the store's root."""
    if "://" in written:
        raise InvalidInput(
            f"{written!r:.80} is a URL; download the pictures first, and name the files"
        )
    name = written.replace("\\", "/")
    if name.startswith("/") and not store.is_remote and os.path.exists(name):
        return os.path.relpath(os.path.realpath(name), os.path.realpath(store.where()))
    return name and posixpath.normpath(posixpath.join(folder, name.lstrip("/")))


def locate(store: Store, requested: Iterable[str]) -> tuple[list[str], Array]:
    """Names and states. A name may lack its suffix, or differ in case, if only one file fits."""
    names, listing = list(requested), _Listing(store)
    if store.is_remote and store.can_list:  # or each name that lacks its suffix takes a request
        entries = np.array([listing.entry(name) for name in names], np.int64)
    else:
        entries = states_of(store, names)
    for at in np.flatnonzero(entries[:, 0] == MISSING).tolist() if store.can_list else ():
        if fitting := listing.fitting(names[at]):
            names[at], entries[at] = fitting, listing.entry(fitting)
    if (entries[:, 0] == MISSING).all():
        example = next(filter(None, names), "")
        advice = listing.advice(example) or "correct the option 'images', or 'image_field'"
        raise InvalidInput(
            f"{store.where()} holds none of the {len(names)} pictures that the table names, such "
            f"as {example!r:.80}; {advice}"
        )
    return names, entries


class _Listing:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._spellings = functools.cache(self._spellings_in)

    @functools.cached_property
    def _entries(self) -> dict[str, Entry]:
        return dict(self._store.entries())

    def entry(self, name: str) -> Entry:
        look_up = self._entries.get if self._store.is_remote else self._store.stat
        return look_up(name) or Entry(MISSING, 0)

    def _spellings_in(self, folder: str) -> dict[str, list[str]]:
        spellings = collections.defaultdict(list)
        try:
            _, files = self._store.children(folder)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        for name in files:
            if has_image_suffix(name):
                for spelling in (name, name.rpartition(".")[0]):
                    spellings[folded(spelling)].append(name)
        return spellings

    def fitting(self, name: str) -> str | None:
        folder, slash, base = name.rpartition("/")
        alike = self._spellings(folder + slash).get(folded(base), []) if base else []
        alike = [each for each in alike if each.rpartition(".")[0] == base] or alike
        if len(alike) > 1:
            raise InvalidInput(
                f"the table names {name!r}, which fits both {alike[0]!r} and {alike[1]!r} in "
                f"{self._store.where(folder)}; write the whole name"
            )
        return folder + slash + alike[0] if alike else None

    def advice(self, name: str) -> str | None:
        """Looks two folders down for it."""
        if not self._store.can_list or not name:
            return None
        tops = [f"{top}/" for top in self._store.children()[0][:50]]
        inner = (f"{top}{each}/" for top in tops for each in self._store.children(top)[0][:20])
        for folder in (*tops, *inner):
            if self.fitting(folder + name):
                return f"it is in {self._store.where(folder[:-1])}, so name that in 'images'"
        return None


def measure(
    store: Store, names: list[str], states: Array, previous: Index | None
) -> dict[str, Array]:
    """Each file's `sizes` and `heads`. Those that the last index has are not read again."""
    keys = np.fromiter(map(key_of, names, *states.T.tolist()), np.uint64)
    before, sizes, heads = earlier_heads(keys, previous)
    new = np.flatnonzero(before < 0)
    jobs = ((int(keys[at]), names[at], int(states[at, 0])) for at in new.data)
    results = for_each_file(Work(read_file_head, store, (), current_journal()), jobs, len(new))
    results = with_progress(results, len(new), "Reading image headers")
    for at, result in zip(new, results, strict=True):
        sizes[at, 0], sizes[at, 1], heads[at] = HEAD.unpack(result)
    return {"sizes": sizes, "heads": heads, KEYS: keys}
