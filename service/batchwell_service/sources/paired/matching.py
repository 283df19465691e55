"""Finds each picture's partner by its name, and never by its position."""

import collections
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.spelling import composed
from batchwell_service.data.storage import above
from batchwell_service.sources.formats import without_image_suffix
from batchwell_service.sources.image_set import ImageSet
from batchwell_service.sources.paired.options import Partner

NO_PARTNER = -1


def _root(source: Any) -> Any:
    return source.options.roots[0] if hasattr(source.options, "roots") else source.options.path


class Matcher:
    def __init__(
        self, main: ImageSet, holder: ImageSet, name: str, partner: Partner, field: str | None
    ) -> None:
        self._main, self._holder, self._name, self._field = main, holder, name, field
        self._match, self._pattern = partner.match or "*", (partner.pattern or "*").split("*")
        self._fits = re.compile(
            "(.*)".join(map(re.escape, composed(self._match).split("*"))), re.DOTALL
        )
        self._is_whole_path = "/" in self._match + "".join(self._pattern)
        split, self._is_beside = getattr(main.options, "split", None), not partner.path
        self._prefixes = [f"{split}/", ""] if split and hasattr(holder.options, "roots") else [""]
        # A field may start above either folder, as in a metadata file that lies there.
        self._tops = [f"{above(_root(each))[1]}/" for each in (holder, main)]
        self._items: dict[str, list[int]] = collections.defaultdict(list)
        for item in range(len(holder)):
            own = self._name_in(holder, item)
            for key in {own, without_image_suffix(own)}:
                self._items[key].append(item)
        # Splits may repeat their names, so what the split's own folder lacks is missing.
        if not field and any(name.startswith(self._prefixes[0]) for name in self._items):
            del self._prefixes[1:]

    def _name_in(self, source: ImageSet, item: int) -> str:
        """Shards may repeat their members' names, so a partner beside a picture is in its shard."""
        return composed(source.name(item) if self._is_beside else source.fields(item)["path"])

    def wanted(self, item: int) -> list[str]:
        """The names that its partner may have."""
        own = self._name_in(self._main, item)
        names = self._named_by_field(item, own) if self._field else self._named_alike(own)
        return list(dict.fromkeys(names))

    def _named_alike(self, own: str) -> Iterator[str]:
        folder, slash, base = ("", "", own) if self._is_whole_path else own.rpartition("/")
        if found := self._fits.fullmatch(
            base if without_image_suffix(self._match) != self._match else without_image_suffix(base)
        ):
            parts = zip(self._pattern, (*found.groups(), ""), strict=True)
            yield composed(folder + slash + "".join(fixed + star for fixed, star in parts))

    def _named_by_field(self, item: int, own: str) -> Iterator[str]:
        if (field := str(self._field)) not in (fields := self._main.fields(item)):
            raise InvalidInput(
                f"no picture has the field {field!r} (found: {', '.join(fields)}); give paired."
                f"{self._name} a 'path', a 'pattern' or another 'field'"
            )
        if not isinstance(written := fields[field], str) or not written:
            return
        name, folder = composed(written.replace("\\", "/")), own
        while folder:  # it starts at its metadata file, which is in one of these
            folder = posixpath.dirname(folder)
            yield posixpath.normpath(posixpath.join(folder, name))
        yield from (posixpath.normpath(name).removeprefix(top) for top in self._tops)

    def partners(self) -> tuple[Array, Array]:
        """For each picture its partner's item, and whether it is itself a partner and so no row."""
        found = np.full(len(self._main), NO_PARTNER, np.int64)
        owners: dict[int, int] = {}
        repeats, inside = self._main.index_columns.get("repeats"), self._inside()
        for item in range(len(self._main)):
            if repeats is not None and not repeats[item]:
                continue
            if fitting := self._fitting(item, inside):
                found[item] = fitting[0]
                owner = owners.setdefault(fitting[0], item)
                if not self._field and self._main.name(owner) != self._main.name(item):
                    self._refuse(
                        f"{self._main.name(owner)!r} and {self._main.name(item)!r} both fit",
                        fitting,
                    )
        is_partner = np.zeros(len(self._main), bool)
        if inside is not None:
            taken = {self._name_in(self._holder, item) for item in owners}
            names = (self._as_holders(item, inside) for item in range(len(self._main)))
            is_partner = np.fromiter(
                (name is not None and (bool(inside) or name in taken) for name in names), bool
            )
        return found, is_partner

    def _fitting(self, item: int, inside: str | None) -> list[int]:
        wanted, own = self.wanted(item), None if inside is None else self._as_holders(item, inside)
        for prefix in self._prefixes:
            items = {other for name in wanted for other in self._items.get(prefix + name, ())}
            fitting = sorted(other for other in items if self._name_in(self._holder, other) != own)
            if len({self._holder.name(other) for other in fitting}) > 1:
                self._refuse(f"{self._main.name(item)!r} fits", fitting)
            if fitting:
                return fitting[:1]
        return []

    def _refuse(self, what: str, items: list[int]) -> None:
        names = " and ".join(repr(self._holder.name(item)) for item in items[:2])
        raise InvalidInput(
            f"for paired.{self._name}, {what} {names}; remove one, or tell them apart with 'match' "
            "and 'pattern', which may end in a suffix"
        )

    def _inside(self) -> str | None:
        """Where the partners' folder lies in the pictures' own, as "" or "a/b/", if it does."""
        if self._is_beside:
            return ""
        main, holder = (_root(each) for each in (self._main, self._holder))
        outer, inner = (
            (os.path.realpath(each) if isinstance(each, Path) else str(each)).rstrip("/") + "/"
            for each in (main, holder)
        )
        return inner[len(outer) :] if inner.startswith(outer) else None

    def _as_holders(self, item: int, inside: str) -> str | None:
        """A picture's name in the partners' source, if it is there too."""
        own = self._name_in(self._main, item)
        if self._is_beside:
            return self._prefixes[0] + own
        return own[len(inside) :] if own.startswith(inside) else None
