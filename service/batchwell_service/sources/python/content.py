"""Tells a dataset's content from another's: by a few of its samples, and by its files."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.index import LOCAL, pack_texts
from batchwell_service.data.storage.disk import stamp_of
from batchwell_service.sources.checksums import Parts
from batchwell_service.sources.python.dataset import Dataset
from batchwell_service.sources.python.opened import Opened, noting_opens
from batchwell_service.sources.python.options import PythonOptions
from batchwell_service.usercode.attempts import Attempt, spread
from batchwell_service.usercode.modules import file_of, is_installed

_SAMPLES, _CHECKED_FILES, _WATCHED_FILES = 16, 32, 64
# Outside `paths`, other files may be settings or pickled caches that differ between machines.
_TABLES = (".npy", ".npz", ".csv", ".tsv", ".jsonl", ".parquet", ".arrow", ".h5", ".hdf5")


class Content:
    """Makes the dataset, and looks at it. The results are for an index."""

    def __init__(self, options: PythonOptions, attempt: Attempt) -> None:
        self._roots = {key: os.path.abspath(path) for key, path in options.paths.items()}
        self._in_args = [
            os.path.abspath(value)
            for value in options.args.values()
            if isinstance(value, str) and value.endswith((*_TABLES, ".pt", ".pth", ".pkl"))
        ]
        for _ in range(2):  # a factory that has just prepared its data will read them from now on
            stamps = {path: stamp_of(path) for path in (*self._roots.values(), *self._in_args)}
            with noting_opens() as by_factory:
                self.dataset = Dataset(options)
            if not any(map(self._name_of, by_factory.written)):
                break
        with noting_opens() as by_samples:
            samples, unsteady = self._samples(attempt)
        opened = Opened(by_factory.read | by_samples.read, by_factory.written | by_samples.written)
        opened.written |= {path: None for path in stamps if stamp_of(path) != stamps[path]}

        checked = self._checked([*stamps, *opened.read], opened)
        watched = list(_data_among([*checked.values(), *opened.read], opened))[:_WATCHED_FILES]
        self.facts: dict[str, Any] = {
            "samples": samples,
            "unsteady": unsteady,
            "files": {name: file_checksum(path) for name, path in checked.items()},
        }
        self.arrays: dict[str, Array] = {
            **pack_texts(f"{LOCAL}checked", map(checked.get, sorted(checked))),  # type: ignore[arg-type]
            **pack_texts(f"{LOCAL}watched", watched),
            **pack_texts(f"{LOCAL}libraries", [_libraries()]),
        }

    def _samples(self, attempt: Attempt) -> tuple[dict[str, dict[str, str]], list[str]]:
        """The digests of their fields, and the fields that are not the same at each read."""
        items = spread(self.dataset.length, _SAMPLES)
        first = {item: attempt(item, self.dataset.digests, item) for item in items}
        made = {item: fields for item, fields in first.items() if fields is not None}
        unsteady = set()
        with _as_another_process():
            for item, fields in reversed(made.items()):
                again = attempt(item, self.dataset.digests, item) or fields
                unsteady |= {key for key, _ in fields.items() ^ again.items()}
        steady = {
            str(item): {key: digest for key, digest in fields.items() if key not in unsteady}
            for item, fields in made.items()
        }
        return steady, sorted(unsteady)

    def _checked(self, paths: list[str], opened: Opened) -> dict[str, str]:
        """The files that can be expected alike on every machine, by name."""
        named = {self._name_of(path): path for path in _data_among(paths, opened)}
        names = sorted(filter(None, named), key=lambda name: (name.count("/"), name))
        return {name: named[name] for name in names[:_CHECKED_FILES]}

    def _name_of(self, path: str) -> str:
        for key, root in self._roots.items():
            if Path(path).is_relative_to(root):
                name = Path(key, Path(path).relative_to(root)).as_posix()
                return "" if path != root and _is_derived(name) else name
        is_data = path in self._in_args or (path.endswith(_TABLES) and not _is_derived(path))
        return f"/{os.path.basename(path)}" if is_data else ""


def _is_derived(path: str) -> bool:
    return "cache" in path.lower() or "/." in path


def file_checksum(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        size = np.array([os.fstat(file.fileno()).st_size])
        parts = Parts(size, lambda _, start, length: os.pread(file.fileno(), length, start))
        return parts.checksum()


def _data_among(paths: Iterable[str], opened: Opened) -> Iterator[str]:
    for path in dict.fromkeys(paths):
        if path not in opened.written and stamp_of(path)[0] and os.access(path, os.R_OK):
            yield path


@contextlib.contextmanager
def _as_another_process() -> Iterator[None]:
    """So that a field which names its process shows. A fork would share the dataset's handles."""
    real, other = os.getpid, os.getpid() + (1 << 22)
    os.getpid = lambda: other
    try:
        yield
    finally:
        os.getpid = real


def _libraries() -> str:
    """The releases of those that are loaded, any of which may change a sample."""
    versions: dict[str, str] = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and name != "batchwell" and is_installed(file_of(module) or ""):
            version = object.__getattribute__(module, "__dict__").get("__version__")
            versions |= {name: str(version)} if isinstance(version, str) else {}
    return fingerprint(versions)
