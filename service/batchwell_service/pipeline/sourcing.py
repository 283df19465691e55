"""A pipeline's source, with those that it is made of: their classes, options and indexes."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.index import Index
from batchwell_service.data.index_cache import current_index
from batchwell_service.data.reader import MemberReader, Reader
from batchwell_service.sources import SOURCES, Source
from batchwell_service.sources.base import Need, scan_with_checksum
from batchwell_service.sources.paired.holders import holder_entry
from batchwell_service.sources.paired.options import PAIRABLE, PairedOptions
from batchwell_service.sources.python.options import PythonOptions
from batchwell_service.sources.survey import Ground, scan_with_survey
from batchwell_service.usercode.importing import find_class


def parse_part(
    entry: Mapping[str, Any],
    built_in: Any,
    base: type,
    where: str,
    folder: Path,
    default: str | None = None,
) -> tuple[str, Any, Any]:
    """The name of a source or a recipe, its class and its options."""
    found = find_class(name := entry.get("type", default), built_in, base, folder, where)
    values = {option: value for option, value in entry.items() if option != "type"}
    return str(name), found, found.options_type.parse(values, where, folder)


@dataclass
class Sourcing:
    entry: Mapping[str, Any]
    where: str
    name: str
    type: Any
    options: Any
    members: list["Sourcing"]
    code: str = ""  # a fingerprint of the user's code behind it

    @classmethod
    def parse(cls, entry: Mapping[str, Any], where: str, folder: Path) -> "Sourcing":
        if "paired" in entry and entry.get("type") in PAIRABLE:
            return cls._with_partners(entry, where, folder)
        name, found, options = parse_part(entry, SOURCES, Source, where, folder)
        entries = enumerate(found.mixed_entries(options))
        members = [cls.parse(each, f"{where}.sources[{at}]", folder) for at, each in entries]
        for member in (each for each in members if each.name == name):
            raise InvalidInput(
                f"{member.where} is a mix in a mix; list its sources in the outer one"
            )
        return cls(entry, where, name, found, options, members)

    @classmethod
    def _with_partners(cls, entry: Mapping[str, Any], where: str, folder: Path) -> "Sourcing":
        from batchwell_service.sources.paired.source import PairedSource

        main = {key: value for key, value in entry.items() if key != "paired"}
        members = [cls.parse(main, where, folder)]
        options = PairedOptions.parse({"paired": entry["paired"]}, where, folder)
        for name, partner in options.paired.items():
            if holder := holder_entry(main, name, partner, own := f"{where}.paired.{name}"):
                members.append(cls.parse(holder, own, folder))
        return cls(entry, where, members[0].name, PairedSource, options, members)

    def __iter__(self) -> Iterator["Sourcing"]:
        """Itself and its members, in the order of their indexes."""
        yield self
        for member in self.members:
            yield from member

    def type_for(self, need: Need) -> Any:
        return self.type.classes_by_need().get(need, self.type)

    def choose_classes(self, need: Need) -> None:
        for each in self:
            each.type = each.type_for(need)

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Sourcing":
        """Each goes to the factories that list it as overridable."""
        options = self.options
        if isinstance(options, PythonOptions):
            own = {key: value for key, value in arguments.items() if key in options.overridable}
            options = options.model_copy(update={"args": options.args | own})
        members = [each.with_arguments(arguments) for each in self.members]
        return replace(self, options=options, members=members)

    def code_names(self) -> list[str]:
        return [name for each in self for name in each.type.code_names(each.options)]

    def settings(self, is_portable: bool = False) -> list[Any]:
        """All that names its index. What is portable lacks the paths."""
        own = [self.type.__name__, self.type.index_version, self.code]
        return [
            *own,
            self.options.portable() if is_portable else self.options.model_dump(mode="json"),
            *(each.settings(is_portable) for each in self.members),
        ]

    def current_indexes(
        self, cache_dir: Path, taken: Mapping[str, Index] | None, **for_trial: Any
    ) -> list[Index]:
        """Those `taken` from the index store, by `where`, need no scan. None means no store."""
        if taken and not self.members and self.where in taken:
            return [taken[self.where]]
        indexes = []
        for member in self.members:
            try:
                indexes += member.current_indexes(cache_dir, taken, **for_trial)
            except InvalidInput as error:
                if not (place := member.where[len(self.where) + 1 :]):
                    raise
                raise InvalidInput(f"{place}: {error}") from error
        for_scan = for_trial if any(each.type.scans_in_trial for each in self) else {}
        if self.members:
            for_scan = for_scan | {"members": self._open_members(indexes, Reader())}
        scanner = functools.partial(scan_with_checksum, self.type, self.options, **for_scan)
        if taken is not None:
            scanner = functools.partial(scan_with_survey, self.grounds, scanner)
        return [current_index(self.settings(), scanner, cache_dir), *indexes]

    def grounds(self) -> list[Ground]:
        return list(self.type.survey_grounds(self.options))

    def open(self, indexes: Sequence[Index], reader: Reader) -> Source:
        members = [self._open_members(indexes[1:], reader)] if self.members else []
        source: Source = self.type(self.options, indexes[0], *members)
        source.item_reader = reader
        return source

    def _open_members(self, indexes: Sequence[Index], reader: Reader) -> list[Source]:
        members: list[Source] = []
        for member in self.members:
            members.append(member.open(indexes, MemberReader(reader, sum(map(len, members)))))
            indexes = indexes[len(list(member)) :]
        return members
