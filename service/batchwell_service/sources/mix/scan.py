"""Learns what a mix's sources must agree on: their fields and their classes."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.index import Scan
from batchwell_service.data.items import NoLabel
from batchwell_service.sources.base import Source
from batchwell_service.sources.labels import by_name
from batchwell_service.sources.mix.options import MixOptions
from batchwell_service.usercode.attempts import Attempt, spread

_ITEMS_TRIED = 8
_Read = Callable[[Source, int], Any]


def scan_mix(options: MixOptions, members: Sequence[Source], read: _Read, attempt: Attempt) -> Scan:
    examples, first = [], 0
    for member in members:
        examples.append(_example(member, first, read, attempt))
        first += len(member)
    has_labels = [not isinstance(each.get("label", NoLabel()), NoLabel) for each in examples]
    scan = Scan(fingerprint([member.index.identity for member in members]))
    scan.facts = {
        "fields": [[key for key in each if isinstance(key, str)] for each in examples],
        "has_labels": has_labels,
        "has_text_ids": any(isinstance(each.get("image_id", 0), str | None) for each in examples),
    }
    facts = [member.set_facts() for member in members]
    lists = [list(each.get("classes", ())) for each in facts if each.get("classes")]
    names = [[*each.get("classes", ()), *each.get("strays", ())] for each in facts]
    given = options.classes or (lists[0] if lists and lists.count(lists[0]) == len(lists) else None)
    given = given or sorted({name for each in lists for name in each})
    for place, own in enumerate(names):
        if lists and has_labels[place] and not own and not options.classes:
            raise InvalidInput(
                f"sources[{place}] numbers its classes, while another source names them; give it, "
                "or the mix, the names in 'classes'"
            )
        if options.classes and has_labels[place] and not own:
            _refuse_unnamed_numbers(members[place], place, len(options.classes))
    joined = [name for own in names for name in own]
    labelling = by_name(joined, np.arange(len(joined)), given)
    tables = np.split(labelling.labels, np.cumsum([len(own) for own in names])[:-1])
    labelling.add_to(scan)
    scan.arrays = {f"labels.{place}": table for place, table in enumerate(tables)}
    return scan


def _refuse_unnamed_numbers(member: Source, place: int, classes: int) -> None:
    if (column := member.lazy_columns().get("label")) and (highest := np.max(column())) >= classes:
        raise InvalidInput(
            f"sources[{place}] has the label {highest}, and 'classes' names only {classes}; list "
            "them all"
        )


def _example(member: Source, first: int, read: _Read, attempt: Attempt) -> Mapping[Any, Any]:
    for item in spread(len(member), _ITEMS_TRIED):
        with contextlib.suppress(BadSample):
            if (found := attempt(first + item, read, member, item)) is not None:
                return found if isinstance(found, Mapping) else {}
    return {}
