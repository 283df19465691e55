"""Which of a recipe's rows a pipeline serves, and how an epoch draws from them."""

import math
import re
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.lazy_arrays import pieces, places_of
from batchwell_service.base.options import Options, suggest
from batchwell_service.data.index import Index
from batchwell_service.data.sampling import MAX_EPOCH_SIZE, Sampling, by_source
from batchwell_service.sources import Source

_Text = Annotated[str, pydantic.Field(min_length=1, max_length=1 << 20)]
_Splits = dict[
    Annotated[str, pydantic.Field(min_length=1, max_length=100)],
    Annotated[float, pydantic.Field(gt=0)],
]


class ChoiceOptions(Options):
    """The keys of a pipeline that choose its data."""

    where: _Text | None = None
    splits: Annotated[_Splits, pydantic.Field(min_length=1, max_length=100)] | None = None
    split_by: _Text | None = None
    balance: _Text | None = None
    epoch_size: int | None = pydantic.Field(None, ge=1, le=MAX_EPOCH_SIZE)

    @pydantic.model_validator(mode="after")
    def _check_splits(self) -> Self:
        if self.split_by and not self.splits:
            raise ValueError("split_by needs splits; add them, as in {train: 0.9, val: 0.1}")
        if self.splits and not math.isclose(total := sum(self.splits.values()), 1, abs_tol=0.011):
            raise ValueError(f"the splits add up to {total:g}; give shares that add up to 1")
        return self

    @property
    def split_names(self) -> list[str]:
        """Sorted, so that their order in the file moves no picture."""
        return sorted(self.splits or ())

    @property
    def main_split(self) -> str:
        """The largest, for a look at the pipeline. It is empty if there are none."""
        return max(self.split_names, key=(self.splits or {}).__getitem__, default="")

    def index_settings(self) -> dict[str, Any]:
        """The options that need an index; empty if none is set."""
        return self.model_dump(
            include={"where", "splits", "split_by", "balance"}, exclude_none=True
        )

    @property
    def needs_sizes(self) -> bool:
        named = f"{self.where} {self.split_by} {self.balance}"
        return bool(re.search(r"\b(width|height)\b", named, re.IGNORECASE))


class Choice:
    def __init__(self, options: ChoiceOptions, source: Source, index: Index | None) -> None:
        """`index` is from `scan_choice`."""
        self._options, self._shares, self._index = options, source.epoch_shares(), index

    def check_split(self, split: str, pipeline: str) -> None:
        names = self._options.split_names
        if split and not names:
            raise InvalidInput(
                f"the pipeline {pipeline!r} has no splits; remove split={split!r:.100}. A split "
                "that has files of its own is a pipeline of its own, whose source names it in "
                "'split'"
            )
        if names and split not in names:
            asked = f"no split {split!r:.100}; {suggest(split, names)}"
            unnamed = f"splits; pass {' or '.join(f'split={name!r}' for name in names)}"
            raise InvalidInput(f"the pipeline {pipeline!r} has {asked if split else unnamed}")

    def rows(self, items: Array, split: str) -> tuple[Array | None, dict[str, int]]:
        """The chosen rows, or None for all, and the count of those that `where` leaves out."""
        if not self._index or not (self._options.where or split):
            return None, {}
        parts, kept = self._index["parts"], []
        wanted = self._options.split_names.index(split) + 1 if split else None

        def marks(some: Array) -> Array:
            kept.append(np.count_nonzero(own := parts[some]))
            return np.asarray(own == wanted if wanted else own)

        rows = places_of(map(marks, pieces(items)))
        if not any(kept):
            raise InvalidInput(f"'where' leaves none of the recipe's {len(items)} rows; loosen it")
        if not len(rows):
            key = f"values of {self._options.split_by!r}" if self._options.split_by else "pictures"
            raise InvalidInput(
                f"the split {split!r} has no rows; raise its share, or add more {key}"
            )
        return rows, {"rows that do not meet 'where'": len(items) - int(sum(kept))}

    def sampling(self, items: Array, augment: bool, split: str) -> Sampling | None:
        """Without `augment` an epoch has each row once, as validation needs."""
        shares, values, size = self._shares, None, None
        if self._options.balance and any(share.blocks for share in shares):
            raise InvalidInput(
                "'balance' needs all rows at hand; remove it, or the source's 'max_disk'"
            )
        if augment:
            values = self._index.arrays.get("values") if self._index else None
            size = self._options.epoch_size
        else:
            shares = [share._replace(weight=None) for share in shares]
        if values is None and not size and not any(each.weight or each.blocks for each in shares):
            return None
        sampling = Sampling(items, shares, values, size)
        if shares[0].weight:
            _refuse_what_gets_no_share(sampling, f" in the split {split!r}" if split else "")
        return sampling

    def signature(self, sampling: Sampling) -> str:
        blocks = [part for share in sampling.shares for part in share.blocks or [None]]
        values = sampling.values is not None and self._index and self._index.identity
        return fingerprint([share[:2] for share in sampling.shares], *blocks, values, sampling.size)


def _refuse_what_gets_no_share(sampling: Sampling, among: str) -> None:
    size = sampling.size or len(sampling.items)
    total = sum(each.weight or 0 for each in sampling.shares)
    has_rows = np.zeros(len(sampling.shares), bool)
    for items in pieces(sampling.items):
        has_rows |= [is_own.any() for is_own in by_source(items, sampling.shares)]
    for place, share in enumerate(sampling.shares):
        if not has_rows[place]:
            raise InvalidInput(
                f"sources[{place}] of the mix has no rows{among}; remove it, or change what "
                "leaves them out. 'where' leaves out rows that lack its column, unless it has "
                f"'OR source = {place}'"
            )
        if size * (share.weight or 0) < total:
            raise InvalidInput(
                f"sources[{place}] would get less than one of an epoch's {size} samples; raise its "
                f"weight, or set epoch_size to {-(-total // (share.weight or 1))} or more"
            )
