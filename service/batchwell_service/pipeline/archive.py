"""Keeps each version's entry and indexes in the cache folder, so that it outlives a restart."""

import contextlib
import logging
import os
import re
import shutil
import time
from pathlib import Path

import filelock
import pydantic

from batchwell.wire.errors import Changed
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.index import Index
from batchwell_service.data.index_cache import link_index
from batchwell_service.pipeline.config import PipelineSpec
from batchwell_service.pipeline.opened import Pipeline

log = logging.getLogger("batchwell")

KEPT_DAYS, KEPT_USED, KEPT_UNUSED = 30, 100, 8
VERSION = re.compile("[0-9a-f]{1,32}")
_DAY = 24 * 3600
_RECORD, _USED = "version.json", "used"


class Record(pydantic.BaseModel):
    spec: PipelineSpec
    code_files: dict[str, str]
    layout: str  # see `Blueprint.index_layout`
    index_count: int


class NotKept(Changed):
    """This machine has no record of a version, though another may have."""


class Archive:
    def __init__(self, cache_dir: Path, file: Path) -> None:
        self._root, self._file = cache_dir.expanduser() / "versions", file.absolute()

    def keep(self, pipeline: Pipeline) -> None:
        """A cache folder that cannot be written to keeps what it has."""
        folder = self._folder(pipeline.name, pipeline.version)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._root / "lock"):
                _write(pipeline, folder)
                self._prune(folder.parent)
        except OSError as error:
            if os.access(self._root.parent, os.W_OK):
                log.warning(
                    "this version of %r will not outlive a restart: %s", pipeline.name, error
                )

    def note_use(self, name: str, version: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder(name, version) / _USED).touch()

    def find(self, name: str, version: str) -> tuple[Record, list[Index]]:
        with contextlib.suppress(OSError, ValueError, KeyError):
            if VERSION.fullmatch(version):
                folder = self._folder(name, version)
                record = Record.model_validate_json((folder / _RECORD).read_bytes())
                files = (folder / f"{number}.index" for number in range(record.index_count))
                return record, [Index(file.open("rb")) for file in files]
        raise NotKept("the cache folder has no record of it")

    def _folder(self, name: str, version: str) -> Path:
        return self._root / fingerprint(os.fsencode(self._file), name) / version

    def _prune(self, own: Path) -> None:
        """Other pipelines' versions are looked at once a day."""
        now, stamp = time.time(), self._root / "pruned"
        is_due = not stamp.exists() or now - stamp.stat().st_mtime > _DAY
        if is_due:
            stamp.touch()
        for versions in filter(Path.is_dir, self._root.iterdir()) if is_due else [own]:
            used = [each for each in versions.iterdir() if (each / _USED).exists()]
            unused = set(versions.iterdir()).difference(used)
            for some, most in ((used, KEPT_USED), (unused, KEPT_UNUSED)):
                for place, (age, each) in enumerate(
                    sorted((now - _touched(it), it) for it in some)
                ):
                    if age > KEPT_DAYS * _DAY or place >= most:
                        shutil.rmtree(each, ignore_errors=True)
            with contextlib.suppress(OSError):
                versions.rmdir()


def _touched(folder: Path) -> float:
    """When a version was last opened or used."""
    return max(each.stat().st_mtime for each in (folder, folder / _USED) if each.exists())


def _write(pipeline: Pipeline, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for number, index in enumerate(pipeline.indexes):
        link_index(index, folder / f"{number}.index")
    # What belongs to this process stays out: its command line may hold a token.
    own: dict[str, object] = {"import_path": None, "argv": [], "settings": {}, "store": None}
    spec = pipeline.spec.model_copy(update=own)
    record = Record(
        spec=spec,
        code_files=pipeline.blueprint.code_files(),
        layout=pipeline.blueprint.index_layout(),
        index_count=len(pipeline.indexes),
    )
    draft = folder / "draft"
    draft.unlink(missing_ok=True)
    draft.touch(0o600)  # an entry may hold secrets from the environment
    draft.write_text(record.model_dump_json(), "utf-8")
    draft.replace(folder / _RECORD)
