"""Numbers a source's classes, so that a label means the same in all of a set's splits."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.spelling import composed
from batchwell_service.data.index import Index, Scan

NO_LABEL = -1
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d{0,17}))(?:\.0*)?")  # pandas writes 3.0, and 007 is a name


class Labelling(NamedTuple):
    labels: Array
    classes: Sequence[str] = ()
    strays: Sequence[str] = ()  # names that `classes` lacks; their numbers go on from its last

    def add_to(self, scan: Scan) -> None:
        """With the checksum, a checkpoint is refused once the classes have other numbers."""
        scan.arrays["labels"] = self.labels
        scan.facts |= {"classes": list(self.classes), "strays": list(self.strays)}
        scan.checksums["labels"] = fingerprint(self.labels.astype(np.int64))[:16]


def label_facts(index: Index) -> dict[str, Any]:
    """For `Source.set_facts`, from an index that may hold a `Labelling`."""
    names = {key: index.facts.get(key, []) for key in ("classes", "strays")}
    return names | {"has_labels": "labels" in index.arrays}


# Takes a source's own class names, and returns all of its set's.
Widen = Callable[[set[str]], Iterable[str]]


def by_name(
    names: Sequence[str | None], codes: Array, given: Sequence[str] | None, widen: Widen = set
) -> Labelling:
    """Item i has the class `names[codes[i]]`."""
    own = {name for name in names if name is not None}
    classes = list(given or sorted(own.union(widen(own))))
    numbers = {composed(name): number for number, name in enumerate(classes)}
    strays = sorted(name for name in own if composed(name) not in numbers)
    numbers |= {name: number for number, name in enumerate([*classes, *strays])}
    table = [NO_LABEL if n is None else numbers.get(n, numbers.get(composed(n))) for n in names]
    return Labelling(np.array(table, np.int32)[codes], classes, strays)


def by_value(
    values: Sequence[Any],
    codes: Array,
    given: Sequence[str] | None,
    widen: Widen = set,
    declared: Sequence[str] = (),
) -> Labelling | None:
    """From names, or from numbers, which `declared` may name. None if the values are neither."""
    names = [class_name(value) for value in values]
    if not any(names) or not all(name is None or name for name in names):
        return None
    is_numbered = all(name is None or _WHOLE.fullmatch(name) for name in names)
    if not is_numbered or (given and not declared and not set(given).isdisjoint(names)):
        if not given:
            _refuse_misspelt(list(filter(None, names)))
        return by_name(names, codes, given, widen)
    numbers = [NO_LABEL if name is None else int(name) for name in names]
    if not (known := declared or given):
        return Labelling(np.array(numbers, np.int64)[codes])
    named = [None if n < 0 else known[n] if n < len(known) else str(n) for n in numbers]
    return by_name(named, codes, given or declared)


def unlabelled(count: int, theirs: set[str], given: Sequence[str] | None) -> Labelling | None:
    """For a split without labels, such as a contest's test set, if other splits have `theirs`."""
    if not (theirs or given):
        return None
    is_numbered = all(map(_WHOLE.fullmatch, theirs))
    return Labelling(
        np.full(count, NO_LABEL, np.int32), given or ([] if is_numbered else sorted(theirs))
    )


def _refuse_misspelt(names: list[str]) -> None:
    """Single letters are left alone, since a and A are two classes of handwriting."""
    words = sorted({name for name in names if not name.lstrip("-").isdecimal()})
    if words and len(words) <= 2 <= len(set(names)) - len(words):
        raise InvalidInput(
            f"the labels are numbers, but for {words[0]!r}; leave a missing label empty, or list "
            "all the names in 'classes'"
        )
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(". ")
        if len(plain) > 1 and (other := seen.setdefault(plain, name)) != name:
            raise InvalidInput(
                f"the labels {other!r} and {name!r} look like one class; spell them alike, or list "
                "all the names in 'classes'"
            )


def class_name(value: Any) -> str | None:
    """None for a gap, and empty for what can be no class, such as 2.5 or a list."""
    if isinstance(value, str):
        text = composed(value.strip())
        return whole[1] if (whole := _WHOLE.fullmatch(text)) else text or None
    if value is None or value != value:
        return None
    is_whole = isinstance(value, int | float) and abs(value) < 1e18 and value == int(value)
    return str(int(value)) if is_whole else ""


def distinct(values: Iterable[Any]) -> tuple[list[Any], Array]:
    """The different values, and each one's place among them."""
    places: dict[Any, int] = {}
    codes = np.fromiter((places.setdefault(value, len(places)) for value in values), np.int32)
    return list(places), codes


def refuse_other_numbers(own: set[str], training: Iterable[str], where: str, theirs: str) -> None:
    """For a split that was named by its path, and so is numbered by itself."""
    ours, trained = sorted(own), sorted(set(training))
    if not own.isdisjoint(trained) and ours != trained[: len(ours)]:
        odd = min(own.symmetric_difference(trained))
        raise InvalidInput(
            f"{where} and {theirs} differ in their classes, such as {odd!r}, so one label would "
            "mean two classes; in both pipelines, point 'path' at the whole set and name the part "
            "in 'split', or list the names in 'classes'"
        )
