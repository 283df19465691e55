"""Which items become rows. It is made from columns alone, and decodes nothing."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.lazy_arrays import counting, pieces, places_of, taken
from batchwell_service.data.plan import Grouping


@dataclass(frozen=True)
class Selection:
    items: Array  # for each row, the source's item; a long one may be a LazyArray
    groups: Array | None = None  # for each row, a number from 0; a batch holds one group
    left_out: dict[str, int] = field(default_factory=dict)  # reason -> count
    signature: str = ""  # names whatever else decides the steps, for the plan's fingerprint
    grouping: Grouping = field(default_factory=Grouping)

    @classmethod
    def of(cls, count: int, repeats: Array | None = None) -> Self:
        """Every item, with as many consecutive rows as it `repeats`."""
        if repeats is None:
            return cls(counting(count))
        if (
            np.shape(repeats) == (count,)
            and np.min(repeats, initial=0) == 0
            and np.max(repeats, initial=0) <= 1
        ):
            return cls(places_of(pieces(np.asarray(repeats))))
        return cls(np.repeat(np.arange(count), repeats))

    def where(self, is_kept: Array, reason: str) -> Self:
        """`is_kept` has a value for each row, and `reason` names the others."""
        groups = None if self.groups is None else self.groups[is_kept]
        kept = replace(self, items=self.items[is_kept], groups=groups)
        return kept.noting({reason: len(self.items) - len(kept.items)})

    def taking(self, rows: Array) -> Self:
        """These rows, numbered from 0 again."""
        groups, grouping = None if self.groups is None else self.groups[rows], self.grouping
        if regroup := grouping.regroup:
            grouping = replace(grouping, regroup=lambda some, *rest: regroup(rows[some], *rest))
        return replace(self, items=taken(self.items, rows), groups=groups, grouping=grouping)

    def noting(self, left_out: dict[str, int]) -> Self:
        counts = {reason: count for reason, count in left_out.items() if count}
        return replace(self, left_out=self.left_out | counts)

    def grouped(
        self, groups: Array | None, grouping: Grouping | None = None, signature: str = ""
    ) -> Self:
        grouping, signature = grouping or Grouping(), self.signature + signature
        return replace(self, groups=groups, grouping=grouping, signature=signature)
