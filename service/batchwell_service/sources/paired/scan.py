"""Builds the index of a source's partners: which item each is, and how its size relates."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.base.findings import finding
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.imaging.picture import Pair
from batchwell_service.data.index import Scan
from batchwell_service.sources.base import Source
from batchwell_service.sources.paired.matching import NO_PARTNER, Matcher
from batchwell_service.sources.paired.options import PairedOptions

_MOST_ZOOM = 16
_MASKS_TRIED, _WHITE = 32, 255
_ITEMS_TRIED = 4  # where sizes are not known without reading


def match_partners(
    options: PairedOptions, main: Any, holders: Mapping[str, Any], fields: Mapping[str, str | None]
) -> Scan:
    scan, is_row = Scan(main.index.identity, facts={"notices": []}), np.ones(len(main), bool)
    found, matchers = {}, {}
    for name, holder in holders.items():
        if fields[name] and hasattr(
            holder.options, "image_field"
        ):  # another column of the same rows
            found[name] = np.where(holder.lacks_picture(), NO_PARTNER, np.arange(len(main)))
        else:
            matchers[name] = Matcher(main, holder, name, options.paired[name], fields[name])
            found[name], is_partner = matchers[name].partners()
            is_row &= ~is_partner
    if (repeats := main.index_columns.get("repeats")) is not None:
        is_row &= repeats > 0
    if not is_row.any():
        raise InvalidInput(
            "every picture is another's partner; tell them apart with 'match' and 'pattern' in "
            "'paired', as in pattern: '*.png'"
        )
    is_kept = is_row.copy()
    for name, items in found.items():
        scan.arrays[f"partners.{name}"] = items
        if len(missing := np.flatnonzero(is_row & (items == NO_PARTNER))):
            wanted = matchers[name].wanted(int(missing[0])) if name in matchers else []
            example = f"{main.name(int(missing[0]))!r}" + (
                f", whose partner would be {wanted[0]!r}" if wanted else ""
            )
            what = f"{len(missing)} of {is_row.sum()} pictures have no {name!r}, such as {example}"
            if len(missing) == is_row.sum():
                raise InvalidInput(
                    f"{what}, while there is {holders[name].name(0)!r}; correct 'path', 'field', "
                    f"or 'match' and 'pattern', in paired.{name}"
                )
            if not options.paired[name].skip_missing:
                raise InvalidInput(
                    f"{what}; add them, or give paired.{name} 'skip_missing: true' to leave those "
                    "out"
                )
            scan.facts["notices"].append(f"{what}; they are left out")
            is_kept[missing] = False
    if not is_kept.all():
        scan.arrays["repeats"] = is_kept * (np.uint8(1) if repeats is None else repeats)
    scan.checksums = {"partners": fingerprint(*found.values())[:16]}
    return scan


def _rows(scan: Scan, main: Source) -> Array:
    return np.flatnonzero(scan.arrays.get("repeats", np.ones(len(main))))


def is_black_and_white(scan: Scan, main: Source, ids_in: Callable[[int], set[int] | None]) -> bool:
    """Whether the first masks hold just 0 and 255, which is then the object and not a gap."""
    seen = set[int]()
    for item in _rows(scan, main)[:_MASKS_TRIED].tolist():
        with contextlib.suppress(BadSample):
            seen |= ids_in(item) or set()
        if seen - {0, _WHITE}:
            return False
    return _WHITE in seen


def zoom_of(
    name: str,
    scan: Scan,
    main: Source,
    holder: Source | None,
    measure: Callable[[int], tuple[Pair, Pair] | None],
) -> float:
    """The commonest whole ratio of the partners' sides to the pictures'."""
    rows = _rows(scan, main)
    own = main.index_columns.get("size")
    theirs = holder.index_columns.get("size") if holder else None
    if own is not None and theirs is not None:
        pairs = np.hstack([own[rows], theirs[scan[f"partners.{name}"][rows]]])
    else:
        rows, pairs = _measured(rows[:_ITEMS_TRIED].tolist(), measure)
    rows, pairs = rows[pairs.all(axis=1)], pairs[pairs.all(axis=1)].astype(np.int64)
    votes = collections.Counter[Fraction]()
    for sizes, count in zip(
        *(each.tolist() for each in np.unique(pairs, axis=0, return_counts=True)), strict=True
    ):
        ratio = Fraction(sizes[2], sizes[0])
        if ratio == Fraction(sizes[3], sizes[1]) and 1 in (ratio.numerator, ratio.denominator):
            votes[ratio] += count if max(ratio, 1 / ratio) <= _MOST_ZOOM else 0
    zoom = (
        max(votes, key=lambda ratio: (votes[ratio], ratio == 1)) if votes.total() else Fraction(1)
    )
    misfits = np.flatnonzero(
        (pairs[:, :2] * zoom.numerator != pairs[:, 2:] * zoom.denominator).any(axis=1)
    )

    def describe(at: int) -> str:
        height, width, *other = pairs[at].tolist()
        turned = ", as if only one had an EXIF orientation" * (other == [width, height])
        return f"{main.name(int(rows[at]))!r}: {height}x{width} and {other[0]}x{other[1]}{turned}"

    if len(misfits) == len(rows) > _ITEMS_TRIED:
        raise InvalidInput(
            f"no {name!r} has its picture's size, or a whole multiple of it ({describe(0)}); "
            f"resize them, or correct paired.{name}"
        )
    what = f"pictures have a {name!r} whose size does not fit, and are bad samples"
    scan.facts["notices"] += finding(misfits, what, describe)
    return float(zoom)


def _measured(
    items: Iterable[int], measure: Callable[[int], tuple[Pair, Pair] | None]
) -> tuple[Array, Array]:
    found = {}
    for item in items:
        with contextlib.suppress(BadSample):
            if sizes := measure(item):
                found[item] = [*sizes[0], *sizes[1]]
    return np.array(list(found), np.int64), np.array(list(found.values()), np.int64).reshape(-1, 4)
