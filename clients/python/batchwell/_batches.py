"""Gives a decoded batch the form that the trainer asked for."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell._settings import Columns
from batchwell.wire.batch import Array, BadRow, Envelope, Tensor
from batchwell.wire.decode import map_leaves
from batchwell.wire.errors import BadSampleWarning, Error, InvalidInput
from batchwell.wire.messages import Description, Request, StepHeader
from batchwell.wire.text import one_line

_MAX_LISTED = 20


@dataclass  # not frozen: Lightning refuses a batch that holds a frozen dataclass
class Info:
    """What `with_info=True` yields beside a batch."""

    index: Array
    valid: Array
    bad: list[BadRow]
    epoch: int
    step: int

    @classmethod
    def of(cls, header: StepHeader, envelope: Envelope) -> "Info":
        index, valid = np.array(envelope.rows, np.int64), np.array(envelope.valid, bool)
        return cls(index, valid, envelope.bad, header.epoch, header.step)


@dataclass(frozen=True)
class Finisher:
    """Runs on the prefetch thread. It holds no loader, so that one can be collected."""

    columns: Columns
    normalize: bool

    @property
    def normalizes_while_decoding(self) -> bool:
        return self.normalize

    def convert(self, tensor: Tensor) -> Any:
        return tensor.data

    def __call__(self, envelope: Envelope) -> Any:
        tree = envelope.tree
        if self.columns is None:
            return self._converted(tree)
        if isinstance(self.columns, Mapping):
            return {new: self._column(tree, key) for new, key in self.columns.items()}
        return tuple(self._column(tree, key) for key in self.columns)

    def _column(self, tree: Any, key: str) -> Any:
        if not isinstance(tree, dict) or key not in tree:
            known = ", ".join(map(str, tree)) if isinstance(tree, dict) else "no named keys"
            raise InvalidInput(f"columns names {key!r}, but a batch has {known}")
        return self._converted(tree[key])

    def _converted(self, tree: Any) -> Any:
        return map_leaves(
            tree, lambda leaf: self.convert(leaf) if isinstance(leaf, Tensor) else leaf
        )


class BadSampleTally:
    """Counts this rank's bad samples in an epoch against `max_bad`."""

    def __init__(self, max_bad: float, request: Request, description: Description) -> None:
        self._max_bad, samples = (
            max_bad,
            min(description.samples or description.rows, description.rows),
        )
        self._allowed = max(1, math.floor(max_bad * samples + 1e-9)) if max_bad else 0
        self._share = self._allowed / request.world_size
        # Then any part of an epoch, as a rank or a resumed run has it, stands for the whole.
        self._is_mixed = request.shuffle and not description.grouped
        self._epoch, self._samples = -1, 0
        self._seen: dict[int, BadRow] = {}

    def count(self, epoch: int, envelope: Envelope) -> None:
        if epoch != self._epoch:
            self._epoch, self._samples, self._seen = epoch, 0, {}
        self._samples += len(envelope.rows)
        self._seen.update((bad.row, bad) for bad in envelope.bad)
        # A rank sees only its own, so it stops when it has more than chance would ever deal it.
        share = min(self._share, self._max_bad * self._samples) if self._is_mixed else self._share
        limit = min(self._allowed, math.ceil(share + 6 * math.sqrt(share) + 6))
        if len(self._seen) > limit:
            listed = list(self._seen.values())[:_MAX_LISTED]
            names = one_line("; ".join(f"{bad.name} ({bad.reason})" for bad in listed))
            more = len(self._seen) - len(listed)
            among = f" among this process's {self._samples}" if limit < self._allowed else ""
            raise Error(
                f"epoch {epoch} has more bad samples than the {limit} that max_bad="
                f"{self._max_bad:g} allows{among}: {names}{f' and {more} more' if more else ''}. "
                "Mend or remove them, or raise max_bad"
            )
        for bad in envelope.bad:
            message = f"{bad.name} is a bad sample ({bad.reason}); a row with valid=False stands in"
            warnings.warn(one_line(message), BadSampleWarning, stacklevel=3)
