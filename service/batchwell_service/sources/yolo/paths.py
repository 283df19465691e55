"""Follows the paths in a YOLO set's data.yaml and in its lists of photos.

Exports are moved, and keep paths such as ../train/images or /content/set/images/train. So a
path's ends are tried too, but none that would stand for another path's photos.
"""

import collections
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.text import read_text
from batchwell_service.sources.yolo.data_file import DataFile, plain_split

# What double quotes make of a backslash and the first letter of a folder, as in "data\train".
_ESCAPED = re.compile(r"[\x00-\x1f\x85\u2028\u2029]")
_FROM_ELSEWHERE = re.compile(r"/|\w:|~|\.\./")


class _Place(NamedTuple):
    path: str
    is_cut: bool  # whether only an end of the written path leads there


class Paths:
    def __init__(self, data: DataFile, root: Path | None) -> None:
        self._data, self._home = data, root or data.file.parent
        self._base = "" if root else _forward(data.root)
        self._has_root = root is not None
        self._split_names = {"train", "val", "test", *map(plain_split, data.splits)}

    def place_of(self, entry: str, split: str) -> str:
        """The folder or list that one of the split's entries names."""
        file = self._data.file
        _refuse_escapes(file, {"path": self._base and self._data.root, split: entry})
        found = self._follow(entry, split)
        # A given root may be one split's own folder. If its name says so, no other can claim it.
        sheds = not found and self._has_root
        found = found or self._follow(entry, split, sheds)
        sheds &= plain_split(self._home.name) != plain_split(split)
        if not found:
            advice = (
                "the option 'root'"
                if self._has_root
                else "set the option 'root' to the set's folder"
            )
            raise InvalidInput(
                f"{file} names {entry!r} under {split!r}, which does not exist from "
                f"{self._home}; mend it, or {advice}"
            )
        for key, others in self._data.splits.items() if found.is_cut else ():
            for other in others:
                rival = self._follow(other, key, sheds)
                if rival and _overlap(found.path, rival.path) and not _nest(entry, other):
                    raise _one_place(f"{file} names", other, entry, found.path)
        return found.path

    def listed(self, file: Path) -> Iterator[str]:
        claims: dict[str, tuple[str, bool]] = {}
        for written, place, names in self.folders_listed(file):
            for name in names:
                photo = os.path.join(place.path, name)
                first, was_cut = claims.setdefault(photo, (written, place.is_cut))
                if (was_cut or place.is_cut) and _parts(first) != _parts(written):
                    raise _one_place(f"{file} lists", f"{first}/{name}", f"{written}/{name}", photo)
                yield photo

    def folders_listed(self, file: Path) -> Iterator[tuple[str, _Place, list[str]]]:
        """Lines start at the list's own folder, at the set's root, or at a folder between them."""
        folders = collections.defaultdict(list)
        for line in filter(None, map(_forward, read_text(file, self._data.encoding).splitlines())):
            written, name = posixpath.split(line.strip('"'))
            folders[written].append(name)
        between = [each for each in file.parents if each.is_relative_to(self._home)]
        roots = [self._home / self._base, self._home, self._data.file.parent]
        starts = list(dict.fromkeys([file.parent, *between, *roots]))
        for written, names in folders.items():
            places = list(self._places(starts, "", written))
            holding = (
                place
                for place in places
                if any(os.path.exists(os.path.join(place.path, name)) for name in names)
            )
            existing = (place for place in places if os.path.isdir(place.path))
            yield written, next(holding, None) or next(existing, places[0]), names

    def _follow(self, entry: str, split: str, sheds: bool = False) -> _Place | None:
        """With `sheds`, the last part of any path from elsewhere is tried alone."""
        last = "".join(_parts(entry)[-1:]).removesuffix(".txt")
        is_named = plain_split(last) == plain_split(split)
        is_named |= sheds and bool(_FROM_ELSEWHERE.match(entry))
        places = self._places([self._home], self._base, _forward(entry), is_named)
        return next((place for place in places if os.path.exists(place.path)), None)

    def _places(
        self, starts: list[Path], base: str, entry: str, is_named: bool = False
    ) -> Iterator[_Place]:
        """The likeliest first. `is_named` says that the entry's last part is enough by itself."""
        written, own = posixpath.join(base, entry), _parts(entry)
        parts, shortest = _parts(written), min(2, len(own))
        # The last part alone must not shed its split: valid/images is not images.
        if len(own) > 1 and (
            is_named
            or (_FROM_ELSEWHERE.match(entry) and plain_split(own[-2]) not in self._split_names)
        ):
            shortest = 1
        ends = ("/".join(parts[at:]) for at in range(len(parts) - shortest + 1))
        for end in (written, *ends):
            is_cut = len(_parts(end)) < len(own)
            for start in starts:
                yield _Place(os.path.normpath(os.path.join(start, end)), is_cut)


def _overlap(first: str, second: str) -> bool:
    are_folders = os.path.isdir(first) and os.path.isdir(second)
    return _nest(first, second) if are_folders else first == second


def _nest(first: str, second: str) -> bool:
    """Whether one path begins with the other."""
    return all(a == b for a, b in zip(_parts(first), _parts(second), strict=False))


def _one_place(where: str, first: str, second: str, place: str) -> InvalidInput:
    return InvalidInput(
        f"{where} {first!r} and {second!r}, but only {place} exists for both; "
        "mend or remove one of them"
    )


def _refuse_escapes(file: Path, paths: dict[str, str]) -> None:
    for key, path in paths.items():
        if _ESCAPED.search(path.removesuffix("\n")):  # a block scalar ends with one
            raise InvalidInput(
                f"{file}: the path {path!r} under {key!r} holds a control character, since a "
                "backslash in double quotes begins an escape; write it with forward slashes, "
                "or in single quotes"
            )


def _parts(path: str) -> list[str]:
    return [part for part in _forward(path).split("/") if part not in ("", ".", "..")]


def _forward(path: str) -> str:
    return path.strip().replace("\\", "/")
