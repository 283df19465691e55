"""Notes which files a scan finds and what its annotation files hold, for others to compare."""

import collections
import contextlib
import os
import struct
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from batchwell.wire.batch import Array
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.data.index import LOCAL, Index, Scan, TextPacker, Texts, pack_texts
from batchwell_service.data.journal import key_of
from batchwell_service.data.scan_processes import Work, for_each_file
from batchwell_service.data.scanning import in_parallel_if_slow, with_progress
from batchwell_service.data.shuffle import hashed
from batchwell_service.data.storage import MISSING, Location, Store, open_store
from batchwell_service.sources.files import MOST_ASKED_ONE_BY_ONE, in_processes, states_of

_SURVEY = f"{LOCAL}survey"
Listing = Iterable[tuple[str, Sequence[str]]]  # each folder, as "" or "a/b/", with names in it
_READ_AT_ONCE, _NAMES_AT_ONCE = 1 << 24, 1 << 16
_MANY_FILES = 50_000  # of annotations, which are then captions or labels, and small
_COMPARING = "Comparing annotation files"


class Ground(NamedTuple):
    """Files below one root that a scan's result rests on."""

    root: Location
    listing: Callable[[Store], Listing]
    annotations: Callable[[Sequence[str]], Iterable[str]] = list  # among one folder's names
    holds_pictures: Callable[[Store, str], bool] = lambda *_: False  # too large to be compared


def by_folder(names: Iterable[str]) -> Listing:
    found = collections.defaultdict(list)
    for name in names:
        folder, slash, base = name.rpartition("/")
        found[folder + slash].append(base)
    return found.items()


def tree(
    store: Store, suffixes: Container[str], top: str = "", also: Container[str] = ()
) -> Listing:
    """The files that have one of these suffixes, or of the names in `also`."""
    for folder, names in store.names(top):
        yield (
            folder,
            [it for it in names if it.rpartition(".")[2].lower() in suffixes or it in also],
        )


def one_file(path: Path) -> Ground:
    return Ground(path.parent, lambda _: [("", [path.name])])


def scan_with_survey(
    grounds: Callable[[], Sequence[Ground]],
    scanner: Callable[[Index | None], Scan],
    previous: Index | None,
) -> Scan:
    """The survey comes first, so that whatever changes during the scan shows as a difference."""
    noted = {}
    with contextlib.suppress(InvalidInput, OSError):  # the scan says better what is wrong
        noted = _survey(each, previous) if (each := grounds()) else {}
    found = scanner(previous)
    scan = found.as_scan() if isinstance(found, Index) else found
    old = {name: scan.arrays.pop(name) for name in [*scan.arrays] if name.startswith(_SURVEY)}
    scan.arrays |= noted
    # A folder's time only spares others a listing, and is not worth a new index.
    are_same = (np.array_equal(old[it], noted[it]) for it in old if not it.endswith(".times"))
    return found if old.keys() == noted.keys() and all(are_same) else scan


def _survey(grounds: Sequence[Ground], previous: Index | None) -> dict[str, Array]:
    arrays = {_SURVEY: np.array([len(grounds)])}
    for table, ground, store in _opened(grounds):
        folders, annotations, anchor = {}, TextPacker(), ""
        for folder, names in ground.listing(store):
            folders[folder] = _hash_of_names(names), _time_of(store, folder)
            anchor = anchor or (folder + min(names) if names else "")
            for name in sorted(ground.annotations(names)):
                annotations.add(folder + name)
        home = _home(store, anchor)
        arrays |= annotations.arrays(f"{table}.files") | pack_texts(f"{table}.folders", folders)
        arrays |= pack_texts(f"{table}.home", [anchor, home])
        states = np.array(list(folders.values()), np.uint64).reshape(-1, 2)
        arrays[f"{table}.names"], arrays[f"{table}.times"] = states.T
        earlier = previous.arrays.get(f"{table}.digests") if previous else None
        files = Texts(arrays, f"{table}.files")
        arrays[f"{table}.digests"] = _digests(ground, store, home, files, earlier)
    return arrays


def is_home(grounds: Sequence[Ground], stored: Scan) -> bool:
    """Whether these are the very folders that were scanned, wherever they are mounted."""
    if grounds and stored.arrays.get(_SURVEY, [0])[0] != len(grounds):
        raise Changed("it was made of other files")
    return all(
        _home(store, (noted := Texts(stored.arrays, f"{table}.home"))[0]) == noted[1]
        for table, _, store in _opened(grounds)
    )


def compare(grounds: Sequence[Ground], stored: Scan) -> list[str]:
    """Raises Changed if an annotation file differs, or if other folders hold other names.

    The scanned folders themselves may grow while all machines keep to one index. It returns those
    in which files have come or gone, as far as their times tell.
    """
    grown = []
    for table, ground, store in _opened(grounds):
        anchor, scanned = Texts(stored.arrays, f"{table}.home")
        hashes, times = stored[f"{table}.names"].tolist(), stored[f"{table}.times"].tolist()
        folders, home = list(Texts(stored.arrays, f"{table}.folders")), _home(store, anchor)
        is_scanned = bool(anchor) and home == scanned
        if not is_scanned or [_time_of(store, it) for it in folders] != times:
            now = {(folder, _hash_of_names(names)) for folder, names in ground.listing(store)}
            if others := now.symmetric_difference(zip(folders, hashes, strict=True)):
                grown.append(store.where(min(others)[0][:-1]))
                if not is_scanned:
                    raise Changed(f"{grown[-1]} holds other files than the folder that was scanned")
        files, digests = Texts(stored.arrays, f"{table}.files"), stored[f"{table}.digests"]
        # A copy's times tell nothing, so they are not asked for, unless a file may not be there.
        is_plain_copy = not (is_scanned or store.is_remote) and digests[:, 1].all()
        if (
            is_plain_copy
            and len(files) >= _MANY_FILES
            and not ground.holds_pictures(store, files[0])
        ):
            found = _hashes_of_small_files(store, files)
        else:
            found = _digests(ground, store, home, files, digests)[:, 1]
        for at in np.flatnonzero(found != digests[:, 1])[:1].tolist():
            fate = "has changed" if is_scanned else "is not known to hold what was scanned"
            raise Changed(f"{store.where(files[at])} {fate}")
    return grown


def _opened(grounds: Sequence[Ground]) -> Iterator[tuple[str, Ground, Store]]:
    for number, ground in enumerate(grounds):
        with open_store(ground.root, is_patient=True) as store:
            yield f"{_SURVEY}{number}", ground, store


def _home(store: Store, anchor: str) -> str:
    """Inodes are alike on all who mount a folder. The root's alone is alike on many disks."""
    if not anchor or store.is_remote:
        return anchor and str(key_of(store.where()))
    inodes = []
    with contextlib.suppress(OSError):
        inodes.append(os.stat(store.where()).st_ino)
        inodes.append(os.lstat(store.where(anchor)).st_ino)
    return repr(inodes)


def _time_of(store: Store, folder: str) -> int:
    with contextlib.suppress(OSError):
        return 0 if store.is_remote else os.stat(store.where(folder)).st_mtime_ns % 2**64
    return 0


def _hash_of_names(names: Sequence[str]) -> int:
    """In any order."""
    return sum(_hash_of_each("\0".join(names))) % 2**64


def _hash_of_each(names: str) -> Iterator[int]:
    return map(xxhash.xxh3_64_intdigest, names.encode("utf-8", "surrogateescape").split(b"\0"))


def _digests(ground: Ground, store: Store, home: str, names: Texts, earlier: Array | None) -> Array:
    """For each file a key of its state, and a hash of its bytes. Those `earlier` are not read."""
    if not len(names):
        return np.zeros((0, 2), np.uint64)
    states = states_of(store, names)
    # An ETag stands for the bytes anywhere. Other files can have the old sizes and times.
    place = np.array([key_of("" if store.is_remote else home)], np.uint64)
    each = [np.fromiter(_hash_of_each(some), np.uint64) for some in names.joined(_NAMES_AT_ONCE)]
    keys = hashed(states[:, 1], hashed(states[:, 0], hashed(np.concatenate(each), place)))
    digests, is_new = np.where(states[:, 0] == MISSING, 0, keys), states[:, 0] != MISSING
    if earlier is not None and len(earlier) and store.can_list:  # a web server may send no ETag
        known = earlier[np.argsort(earlier[:, 0])]
        known = known[np.searchsorted(known[:, 0], keys).clip(max=len(known) - 1)]
        is_known = known[:, 0] == keys
        digests[is_known], is_new = known[is_known, 1], is_new & ~is_known
    new = np.flatnonzero(is_new)
    are_many = store.is_remote and len(names) > MOST_ASKED_ONE_BY_ONE
    if len(new) and not (are_many or ground.holds_pictures(store, names[int(new[0])])):
        jobs = ((0, names[at], int(states[at, 0])) for at in new.data)
        hashes = for_each_file(Work(_hash_of_file, store), jobs, len(new))
        hashes = with_progress(hashes, len(new), _COMPARING)
        digests[new] = np.frombuffer(b"".join(hashes), ">u8")
    return np.stack([keys, digests], axis=1)


def _hashes_of_small_files(store: Store, names: Texts) -> Array:
    packed = in_processes(_packed_hashes, store, names)
    hashes = (each for some in packed for (each,) in struct.iter_unpack(">Q", some))
    return np.fromiter(with_progress(hashes, len(names), _COMPARING), np.uint64)


def _packed_hashes(store: Store, names: str) -> bytes:
    contents = in_parallel_if_slow(store.read, names.split("\0"))
    return b"".join(xxhash.xxh3_64_digest(data) for data, _ in contents)


def _hash_of_file(store: Store, name: str, size: int) -> bytes:
    if size <= _READ_AT_ONCE or not store.can_list:
        return xxhash.xxh3_64_digest(store.read(name)[0])
    digest = xxhash.xxh3_64()
    for start in range(0, size, _READ_AT_ONCE):
        digest.update(store.read(name, start, min(_READ_AT_ONCE, size - start))[0])
    return digest.digest()
