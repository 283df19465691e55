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
from batchwell_service.data.journal import Journal, keeping

log = logging.getLogger("batchwell")
_cache_dir: contextvars.ContextVar[Path] = contextvars.ContextVar("cache_dir")


def default_cache_dir() -> Path:
    if chosen := os.environ.get("BATCHWELL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "batchwell")


def scans_cache_dir() -> Path:
    """For a scan that keeps more than its index."""
    return _cache_dir.get(None) or default_cache_dir().expanduser().absolute()


def current_index(
    settings: list[Any], scanner: Callable[[Index | None], Scan | Index], cache_dir: Path
) -> Index:
    """`settings` names the index. `scanner` gets the last one, and returns it if it still holds."""
    key = fingerprint(__version__, FORMAT, *settings)
    path = cache_dir.expanduser() / "indexes" / f"{key}.index"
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
        with keeping(journal):
            scan = scanner(_open_if_whole(path))
        try:
            index = scan if isinstance(scan, Index) else _store(scan, path)
            notes.unlink(missing_ok=True)
        except OSError as error:
            raise unwritable(cache_dir, error) from None
        return index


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
