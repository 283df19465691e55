"""Decides from their names which of a shard's pictures are rows, and which texts go with each."""

import collections
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from batchwell_service.sources.formats import suffix_of


class Text(NamedTuple):
    """The member a.info.json has the stem "a.info" and the kind "json"."""

    stem: str
    kind: str


def sample_key(name: str) -> str:
    """WebDataset's: the name up to the first dot after its folder."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _is_word(part: str) -> bool:
    """Whether it may name a part of a sample, as depth does, and not continue a name, as 05."""
    return part[:1].isalpha() and "." not in part


class Pairing:
    """A dot may part a sample's key from a role (a.depth.png), or be in a name (22.05.png)."""

    def __init__(
        self,
        images: Collection[str],
        other_pictures: Iterable[str],
        texts: Iterable[Text],
        fields_in: Callable[[str, Text], set[str]],
    ) -> None:
        """`fields_in(role, text)` names the fields that a text gives, such as caption."""
        self._fields_in = fields_in
        # The texts at each stem, with their roles: a.info.json is at "a" as "info", a.json as "".
        self._texts: dict[str, list[tuple[str, Text]]] = {}
        stems = {stem for name in (*images, *other_pictures) for stem in (name, _stem(name))}
        for text in sorted(texts):
            stem, _, role = text.stem.rpartition(".")
            if text.stem in stems or text.stem == sample_key(text.stem):
                stem, role = text.stem, ""
            if not role or (_is_word(role) and "/" not in role):
                self._texts.setdefault(stem, []).append((role, text))
        self._main: dict[str, str] = {}  # for each key, the picture that is named by it alone
        for name in images:
            if (key := _stem(name)) == sample_key(name):
                self._main[key] = min(name, self._main.get(key, name), key=suffix_of)  # JPEG first
        self.rows = [name for name in images if self._is_row(name)]
        self._keys_with_own_texts = {
            sample_key(name) for name in self.rows if self._own_texts(name)
        }

    def texts_of(self, row: str) -> list[tuple[str, Text]]:
        """With their roles, the nearest first."""
        key = sample_key(row)
        found = [*self._texts.get(row, ()), *self._texts.get(_stem(row), ())]
        if key != _stem(row) and (key not in self._main or self._is_version(row)):
            # Where rows have texts of their own, a.x.txt is that of a picture that is missing.
            is_one_sample = key not in self._keys_with_own_texts
            found += [each for each in self._texts.get(key, ()) if is_one_sample or not each[0]]
        return found

    def sharing(self) -> list[list[str]]:
        """Groups of rows with one key, which no text of their own shows to be separate samples."""
        groups = collections.defaultdict(list)
        for name in self.rows:
            if not self._own_texts(name):
                groups[sample_key(name)].append(name)
        return [group for group in groups.values() if len(group) > 1]

    def parts_of_one_sample(self) -> list[str]:
        """Rows such as a.rgb.jpg and a.depth.png that share a text, or whose roles recur."""
        seen = set()
        for group in self.sharing():
            key = sample_key(group[0])
            roles = frozenset(_stem(name)[len(key) + 1 :] for name in group)
            if len(roles) > 1 and all(map(_is_word, roles)):
                if roles in seen or key in self._texts:
                    return group
                seen.add(roles)
        return []

    def _is_row(self, name: str) -> bool:
        """Beside a.jpg, a.png and a.depth.png are parts of its sample, unless there is a sign."""
        key = sample_key(name)
        if (main := self._main.get(key, name)) == name:
            return True
        own, mains = self._own_texts(name), [*self._texts.get(main, ()), *self._texts.get(key, ())]
        if name[len(key) + 1].isdigit():  # 22.05.png beside 22.png, or else a numbered mask
            return bool(own) or (not mains and suffix_of(name) == suffix_of(main))
        if not own:
            return False
        # Described as a sample is, and not by something like the scale of a depth map.
        fields, main_fields = (
            {field for each in texts for field in self._fields_in(*each)} for texts in (own, mains)
        )
        return "caption" in fields or "label" in fields & main_fields or fields == main_fields

    def _is_version(self, row: str) -> bool:
        """a.v2.jpg with a.v2.txt shares the a.cls of a.jpg, but 22.05.png not that of 22.png."""
        has_caption = any(
            not role and text.kind not in ("json", "cls") for role, text in self._own_texts(row)
        )
        return has_caption and _is_word(_stem(row)[len(sample_key(row)) + 1 :])

    def _own_texts(self, image: str) -> list[tuple[str, Text]]:
        stems = (image,) if _stem(image) == sample_key(image) else (image, _stem(image))
        return [each for stem in stems for each in self._texts.get(stem, ())]
