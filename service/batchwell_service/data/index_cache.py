"""Keeps each index in the cache folder, and scans again when the data have changed."""

import contextlib
import contextvars
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from batchwell import __version__
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.index import FORMAT, Index, Scan
from batchwell_service.data.journal import Journal

log = logging.getLogger("batchwell")
# Set during a scan, which spares every source's `scan` two further arguments.
_cache_dir: contextvars.ContextVar[Path] = contextvars.ContextVar("cache_dir")
_journal: contextvars.ContextVar[Journal] = contextvars.ContextVar("journal")


def default_cache_dir() -> Path:
    if chosen := os.environ.get("BATCHWELL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "batchwell")


def scans_cache_dir() -> Path:
    """For a scan that keeps more than its index."""
    return _cache_dir.get(None) or default_cache_dir().expanduser().absolute()


def current_journal() -> Journal:
    """Ask on the thread that the scan was called on. Outside a cache, it keeps nothing."""
    return _journal.get(None) or Journal(Path(os.devnull))


def current_index(
    settings: list[Any], scanner: Callable[[Index | None], Scan], cache_dir: Path
) -> Index:
    """`settings` names the index. `scanner` gets the last one, and returns it if it still holds."""
    path = _path_of(settings, cache_dir)
    lock = filelock.FileLock(path.with_suffix(".lock"))
    notes = path.with_suffix(".journal")
    with contextlib.ExitStack() as stack:
        stack.callback(_cache_dir.reset, _cache_dir.set(cache_dir.expanduser().absolute()))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock)
            journal = stack.enter_context(contextlib.closing(Journal(notes)))
        except OSError as error:
            if (index := _open_if_whole(path)) and index.is_like(scanner(index)):
                return index
            raise unwritable(cache_dir, error, "its index is outdated" if index else "") from None
        stack.callback(_journal.reset, _journal.set(journal))
        scan = scanner(_open_if_whole(path))
        try:
            index = scan if isinstance(scan, Index) else _store(scan, path)
            notes.unlink(missing_ok=True)
        except OSError as error:
            raise unwritable(cache_dir, error) from None
        return index


def time_of(settings: list[Any], cache_dir: Path) -> float | None:
    """When the last index was made, if there is one."""
    with contextlib.suppress(OSError):
        return _path_of(settings, cache_dir).stat().st_mtime
    return None


def propose(index: Index, settings: list[Any], cache_dir: Path) -> None:
    """Makes it the last index, for the next scan to go on from, unless one is under way."""
    path = _path_of(settings, cache_dir)
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock"), timeout=0):
            link_index(index, path)


def link_index(index: Index, target: Path) -> None:
    """A new scan replaces an index's file and never writes into it, so a link keeps it."""
    own = os.fstat(index.file.fileno())
    if target.exists() and os.path.samestat(own, target.stat()):
        return
    draft = target.with_suffix(".link")
    draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        os.link(index.file.name, draft)
    if not (draft.exists() and os.path.samestat(own, draft.stat())):
        draft.unlink(missing_ok=True)
        draft.write_bytes(index.memory)
    draft.replace(target)


def _path_of(settings: list[Any], cache_dir: Path) -> Path:
    key = fingerprint(__version__, FORMAT, *settings)
    return cache_dir.expanduser() / "indexes" / f"{key}.index"


def _store(scan: Scan, path: Path) -> Index:
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        scan.write(file)
        os.fsync(file.fileno())
    draft.replace(path)
    return Index(path.open("rb"))


def _open_if_whole(path: Path) -> Index | None:
    try:
        return Index(path.open("rb"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.warning("rebuilding the damaged index %s (%s)", path, error)
        return None


def unwritable(cache_dir: Path, error: OSError, need: str = "") -> InvalidInput:
    return InvalidInput(
        f"cannot write to the cache folder {cache_dir}: {error.strerror}"
        f"{need and f', and {need}'}; "
        "choose another with --cache-dir or BATCHWELL_CACHE_DIR"
    )
