"""The pipelines file."""

import contextlib
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import pydantic

from batchwell.wire.errors import Error, InvalidInput, NotFound
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import Options, listed, suggest
from batchwell_service.base.sizes import bytes_in
from batchwell_service.base.yaml_file import read_yaml
from batchwell_service.pipeline.choice import ChoiceOptions
from batchwell_service.pipeline.variables import expand
from batchwell_service.transforms.base import Entries

FORMAT_VERSION = 1
NEWEST, SCAN = "newest", ""
_LEAST_CACHE = 10**6
_MOUNT = re.compile(r"\$\{[^}]*\}(?=/|\Z)|")
_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")
_FACTORY = re.compile(r"[\w.-]+:(?!.*\.ya?ml$)[\w.]+")


class _File(Options):
    version: int = FORMAT_VERSION
    pipelines: dict[str, Any]


def _cache_bytes(value: Any) -> int:
    size = 0 if value in (None, False, "false") else bytes_in(str(value))
    if size is None or 0 < size < _LEAST_CACHE:
        raise ValueError("it should be a size of 1MB or more, such as 512MiB or 4GB")
    return size


class Entry(ChoiceOptions):
    source: dict[str, Any]
    recipe: dict[str, Any] = pydantic.Field(default_factory=dict)
    transforms: Entries = ()
    depends_on: Annotated[tuple[str, ...], pydantic.BeforeValidator(listed)] = ()
    sample_timeout: float = pydantic.Field(60, gt=0)
    cache: Annotated[int, pydantic.BeforeValidator(_cache_bytes)] = 0


class Findings(pydantic.BaseModel):
    """What a trial of the user's code has shown. See `trial`."""

    lists: list[str] = []  # fields that cannot be stacked in every batch
    modules: dict[str, tuple[str, str]] = {}  # imported as the code ran: their files and digests


class StoreUse(pydantic.BaseModel):
    location: str = pydantic.Field(repr=False)  # of the index store; it may hold a password
    wanted: str  # NEWEST, SCAN, or the version whose indexes are to be taken


class PipelineSpec(pydantic.BaseModel):
    """One entry as it was read, so that a restarted worker process never sees a later edit."""

    file: Path
    name: str
    entry: Entry
    # Where the user's modules were looked for. Their code may extend sys.path as it runs.
    import_path: list[str] | None = None
    # What the user's modules saw and held in the process that read the file.
    argv: list[str] = []
    settings: dict[str, str] = {}
    findings: Findings | None = None
    arguments: dict[str, Any] = {}  # that a trainer has set, in place of the factory's defaults
    written_source: str = ""  # a fingerprint of its `_spelling`
    store: StoreUse | None = None

    def with_store(self, location: str | None, wanted: str) -> "PipelineSpec":
        store = StoreUse(location=location, wanted=wanted) if location else None
        return self.model_copy(update={"store": store})

    @property
    def where(self) -> str:
        is_factory = all(map(_FACTORY.fullmatch, self.file.name.split(",")))
        return self.name if is_factory else f"{self.file}: pipelines.{self.name}"


def own_arguments() -> list[str]:
    """This process's command line, as a spec holds it."""
    return [os.fsencode(word).decode("latin-1") for word in sys.argv]


def read_pipelines(path: Path, only: str | None = None) -> list[PipelineSpec]:
    """`path` is a pipelines file, or `module:function` in the folder that holds the module.

    An empty `only` asks for the one pipeline that there is.
    """
    path = path.absolute()
    entries = _factories(path) or _entries_of(path)
    only = only_pipeline(entries) if only == "" else only
    if only is not None and only not in entries:
        raise NotFound(f"{path} has no pipeline {only!r}; {suggest(only, entries)}")
    return [_spec(path, name, entries[name]) for name in (entries if only is None else [only])]


def read_entries(path: Path) -> dict[str, PipelineSpec | Error]:
    """For a service, where an entry with a mistake fails alone."""
    path, specs = path.absolute(), dict[str, PipelineSpec | Error]()
    with contextlib.suppress(OSError):
        if not path.stat().st_nlink:
            raise InvalidInput(
                f"{path} was replaced outside this container, which still sees the old file; "
                "mount its folder and not the file, or restart the container"
            )
    for name, entry in (_factories(path) or _entries_of(path)).items():
        try:
            specs[name] = _spec(path, name, entry)
        except Error as error:
            specs[name] = error
    return specs


def file_fingerprint(path: Path) -> str:
    """Alike on all machines that have the same pipelines file."""
    try:
        return fingerprint(repr(_factories(path) or _entries_of(path)))
    except Error:
        return fingerprint(os.urandom(8))


def _spec(path: Path, name: str, entry: Any) -> PipelineSpec:
    where = f"{path}: pipelines.{name}"
    try:
        parsed = Entry.parse(expand(entry, where), where)
        written = fingerprint(repr(_spelling(entry["source"], where)))
        return PipelineSpec(file=path, name=name, entry=parsed, written_source=written)
    except RecursionError:
        raise InvalidInput(f"{where} contains itself; remove the alias") from None


def _spelling(value: Any, where: str) -> Any:
    """A variable that begins a path stands for a mount, and stays open. Any other chooses data."""
    if isinstance(value, dict):
        return {key: _spelling(item, where) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelling(item, where) for item in value]
    if not (isinstance(value, str) and (mount := _MOUNT.match(value))):
        return value
    return _SECRETS.sub("", mount[0] + expand(value[mount.end() :], where))


def _factories(path: Path) -> dict[str, Any] | None:
    """The entries that `module:function` stands for. Several are separated by commas."""
    factories = path.name.split(",")
    if not all(map(_FACTORY.fullmatch, factories)) or os.path.lexists(path):
        return None
    entries: dict[str, Any] = {}
    for factory in factories:
        module, _, function = factory.partition(":")
        if module.endswith(".py"):
            raise InvalidInput(
                f"write {factory!r} with the module's name, like 'my_project.data:{function}'"
            )
        if (name := function.rpartition(".")[2]) in entries:
            raise InvalidInput(f"two functions are named {name!r}; use a pipelines file")
        entries[name] = {"source": {"type": "python", "factory": factory}}
    return entries


def _entries_of(path: Path) -> dict[str, Any]:
    content = read_yaml(path)
    if not isinstance(content, dict) or not content or content.get("pipelines", 1) in (None, {}):
        raise InvalidInput(f"{path} names no pipelines; list them under the key 'pipelines:'")
    if str(content.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise InvalidInput(
            f"{path} has version {content['version']!r} and this Batchwell reads "
            f"{FORMAT_VERSION}; upgrade Batchwell"
        )
    return _File.parse(content, str(path)).pipelines


def only_pipeline(names: Collection[str]) -> str:
    """For one who has named none."""
    if len(names) != 1:
        raise InvalidInput(f"name a pipeline; there are several: {', '.join(names)}")
    return next(iter(names))
