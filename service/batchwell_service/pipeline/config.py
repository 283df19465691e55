"""The pipelines file."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import pydantic

from batchwell.wire.errors import InvalidInput, NotFound
from batchwell_service.base.options import Options, listed, suggest
from batchwell_service.base.sizes import bytes_in
from batchwell_service.base.yaml_file import read_yaml
from batchwell_service.pipeline.choice import ChoiceOptions
from batchwell_service.transforms.base import Entries

FORMAT_VERSION = 1
_LEAST_CACHE = 10**6


class _File(Options):
    version: int = FORMAT_VERSION
    pipelines: dict[str, Any]


def _cache_bytes(value: Any) -> int:
    size = 0 if value is None or value is False else bytes_in(str(value))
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

    @property
    def where(self) -> str:
        return f"{self.file}: pipelines.{self.name}"


def read_pipelines(path: Path, only: str | None = None) -> list[PipelineSpec]:
    path = path.absolute()
    content = read_yaml(path)
    if not isinstance(content, dict) or not content or content.get("pipelines", 1) in (None, {}):
        raise InvalidInput(f"{path} names no pipelines; list them under the key 'pipelines:'")
    if str(content.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise InvalidInput(
            f"{path} has version {content['version']!r} and this Batchwell reads "
            f"{FORMAT_VERSION}; upgrade Batchwell"
        )
    entries = _File.parse(content, str(path)).pipelines
    if only is not None and only not in entries:
        raise NotFound(f"{path} has no pipeline {only!r}; {suggest(only, entries)}")
    specs = []
    for name in entries if only is None else [only]:
        where = f"{path}: pipelines.{name}"
        try:
            entry = Entry.parse(_expand(entries[name], where), where)
        except RecursionError:
            raise InvalidInput(f"{where} contains itself; remove the alias") from None
        specs.append(PipelineSpec(file=path, name=name, entry=entry))
    return specs


def _expand(value: Any, where: str) -> Any:
    """Fills in ${VAR} and ${VAR:-default}. After parsing, so a value cannot add YAML."""
    if isinstance(value, dict):
        return {key: _expand(item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, where) for item in value]
    if not isinstance(value, str):
        return value

    def look_up(match: re.Match[str]) -> str:
        name, default = match.groups()
        found = os.environ.get(name) or default
        if found is None:
            raise InvalidInput(f"{where} uses ${{{name}}}, which is not set; export {name}")
        return found

    return re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", look_up, value)
