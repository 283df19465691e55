"""Works `where`, `splits` and `balance` out once, into an index that workers inherit."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data.columns import (
    TEXT,
    Column,
    Columns,
    as_column,
    as_text,
    codes_of,
    retyped,
)
from batchwell_service.data.index import Index, Scan
from batchwell_service.pipeline.choice import ChoiceOptions
from batchwell_service.sources import Source
from batchwell_service.sources.columns import columns_of

_HASHED_AT_ONCE = 1 << 16


def scan_choice(options: ChoiceOptions, source: Source, previous: Index | None) -> Scan:
    """`parts` is 0 for an item that is left out, and else numbers its split from 1."""
    if previous and previous.facts["of"] == source.index.content:
        return previous
    columns, is_kept = columns_of(source), np.ones(len(source), bool)
    if options.where:
        from batchwell_service.data.conditions import meets

        if not (is_kept := meets(options.where, columns, len(source))).any():
            raise InvalidInput(
                f"'where' leaves none of the source's {len(source)} items; loosen it"
            )
    arrays = {"parts": is_kept.astype(np.uint8)}
    if options.splits:
        shares = np.array([options.splits[name] for name in options.split_names])
        # Each split but the last ends at a share of all hashes.
        ends = (np.cumsum(shares / shares.sum())[:-1] * 2.0**64).astype(np.uint64)
        hashes = _split_hashes(options.split_by, source, columns, is_kept)
        for end in ends:
            arrays["parts"][is_kept] += hashes >= end
    if options.balance:
        arrays["values"] = _balanced_values(options.balance, source, columns, is_kept)
    return Scan(fingerprint(*arrays.values()), arrays, {"of": source.index.content})


def _split_hashes(split_by: str | None, source: Source, columns: Columns, is_kept: Array) -> Array:
    """For each kept item. They must never change, or pictures would move between splits."""
    if not split_by:
        return _name_hashes(source.picture_names(), is_kept)
    if columns.find(split_by) == "label" and columns.find("class"):
        split_by = "class"  # a label changes when a class is added
    groups = as_text(columns.get(split_by, "'split_by'")).fill_null("")
    hashes, is_alone = _text_hashes(groups, is_kept), pc.equal(groups, "").to_numpy() & is_kept
    if is_alone.any():
        hashes[is_alone[is_kept]] = _name_hashes(source.picture_names(), is_alone)
    return hashes


def _name_hashes(names: Any, is_wanted: Array) -> Array:
    hashes, start = [], 0
    for part in _parts(names):
        own, start = is_wanted[start : start + len(part)], start + len(part)
        is_hashed = isinstance(part, np.ndarray) and part.dtype == np.uint64
        hashes.append(part[own] if is_hashed else _text_hashes(as_text(as_column(part)), own))
    return np.concatenate(hashes)


def _parts(names: Any) -> list[Any]:
    return (
        [part for each in names for part in _parts(each)] if isinstance(names, tuple) else [names]
    )


def _text_hashes(texts: Column, is_wanted: Array) -> Array:
    hashes = []
    for start in range(0, len(texts), _HASHED_AT_ONCE):
        some = texts.slice(start, _HASHED_AT_ONCE).filter(
            is_wanted[start : start + _HASHED_AT_ONCE]
        )
        if not pc.all(pc.string_is_ascii(some), min_count=0).as_py():
            some = pc.utf8_normalize(some, "NFD")  # as macOS spells a file's name
        spelt = some.cast(pa.large_binary()).to_numpy()
        hashes.append(np.fromiter(map(xxhash.xxh3_64_intdigest, spelt), np.uint64, len(spelt)))
    return np.concatenate(hashes)


def _balanced_values(name: str, source: Source, columns: Columns, is_kept: Array) -> Array:
    column = columns.get(name, "'balance'")
    column = column.cast(retyped(column.type))
    if pa.types.is_nested(column.type):
        raise InvalidInput(
            f"'balance' needs one value for each row, and {name!r} holds several; name another "
            "column"
        )
    is_gap = pc.is_null(column, nan_is_null=True)
    if column.type == TEXT:
        is_gap = pc.equal(column, "").fill_null(True)
    elif columns.find(name) == "label":
        is_gap = pc.less(column, 0).fill_null(True)
    gaps, firsts = is_gap.to_numpy() & is_kept, [share.first for share in source.epoch_shares()]
    # A source of a mix that lacks the column is not balanced.
    for own, kept in zip(np.split(gaps, firsts[1:]), np.split(is_kept, firsts[1:]), strict=True):
        if own.any() and (own.sum() < kept.sum() or len(firsts) == 1):
            condition = "label >= 0" if name == "label" else f'"{name}" IS NOT NULL'
            raise InvalidInput(
                f"{own.sum()} items have no value in {name!r}, and 'balance' would give them a "
                "share "
                f"as a class; leave them out with the condition {condition}"
            )
    return codes_of(column)[1]
