"""The order of an epoch, cut into global steps. Pure: no I/O, no clock, no state.

A checkpoint is a position in this order, so the order must be the same in every release.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchwell._errors import InvalidInput
from batchwell._wire.batch import Array

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _mix(values: Array) -> Array:
    """SplitMix64's finaliser: a bijection on uint64, so distinct inputs never tie."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def permutation(count: int, seed: int, epoch: int) -> Array:
    """Sorts by hashed keys, since numpy does not promise that its own shuffle stays the same."""
    key = _mix(_mix(np.array([seed ^ _GOLDEN_RATIO], np.uint64)) + np.uint64(epoch))
    keys = np.arange(count, dtype=np.uint64)
    keys *= np.uint64(_GOLDEN_RATIO)
    keys += key
    return np.argsort(_mix(keys))


class Step(NamedTuple):
    """One global step: what all ranks together take at once."""

    epoch: int
    number: int
    start: int
    end: int
    last: bool
    rows: Array
    draws: Array  # each row's place in the shuffle, which seeds its sample
    group: int

    def share(self, rank: int, world_size: int, batch_size: int) -> tuple[Array, Array, Array]:
        """A rank's (rows, draws, valid). Rows are dealt like cards, which spreads the repeats."""
        count = len(self.rows)
        size = count if world_size == 1 else batch_size * world_size
        places = np.arange(rank, size, world_size)
        return self.rows[places % count], self.draws[places % count], places < count


@dataclass(frozen=True)
class Plan:
    """What fixes the global steps. The number of ranks is no part of it."""

    rows: Array | int  # the subset, or how many rows there are from 0
    groups: Array | None
    shuffle: bool
    seed: int
    global_batch_size: int
    drop_last: bool

    def __len__(self) -> int:
        return self.rows if isinstance(self.rows, int) else len(self.rows)

    def step_count(self) -> int:
        counts = np.array([len(self)])
        if self.groups is not None:
            chosen = slice(self.rows) if isinstance(self.rows, int) else self.rows
            counts = np.bincount(self.groups[chosen])
        rounding = 0 if self.drop_last else self.global_batch_size - 1
        return int(((counts + rounding) // self.global_batch_size).sum())

    def epoch(self, number: int) -> "Epoch":
        if not self.step_count():
            raise InvalidInput(
                f"an epoch has no steps: {len(self)} rows fill no global batch of "
                f"{self.global_batch_size}, and drop_last or forever() leaves out the rest; "
                "lower batch_size"
            )
        order = permutation(len(self), self.seed, number) if self.shuffle else np.arange(len(self))
        return Epoch(self, number, order if isinstance(self.rows, int) else self.rows[order])


class Epoch:
    def __init__(self, plan: Plan, number: int, order: Array) -> None:
        self.number = number
        self._size, self._drop_last, self._order = plan.global_batch_size, plan.drop_last, order
        self._groups = plan.groups
        self._grouped = None if plan.groups is None else _group(plan.groups[order], self._size)

    def step_at(self, position: int) -> Step | None:
        """The step that begins after `position` samples, if the epoch has one. Constant time."""
        if self._grouped is None:
            number = -(-position // self._size)
            end = min(position + self._size, len(self._order))
            following = min(self._size, len(self._order) - end)
            draws = np.arange(position, end) if position < end else np.arange(0)
        else:
            all_draws, starts = self._grouped
            number = int(np.searchsorted(starts, position))
            if number >= len(starts) - 1:
                return None
            if starts[number] != position:
                raise InvalidInput(
                    f"position {position} lies inside a step; resume with the global batch size "
                    "that the checkpoint was saved with"
                )
            end = int(starts[number + 1])
            following = int(starts[min(number + 2, len(starts) - 1)]) - end
            draws = all_draws[position:end]
        least = self._size if self._drop_last else 1
        if len(draws) < least:
            return None
        rows = self._order[draws]
        group = 0 if self._groups is None else int(self._groups[rows[0]])
        return Step(self.number, number, position, end, following < least, rows, draws, group)


def _group(groups: Array, size: int) -> tuple[Array, Array]:
    """The draws in step order, and where each step starts in them.

    A group gives a step each time that the shuffle has filled it. Leftovers come last.
    """
    by_group = np.argsort(groups, kind="stable")
    counts = np.bincount(groups)
    place_in_group = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    firsts = np.flatnonzero(place_in_group % size == 0)
    lengths = np.diff(firsts, append=len(groups))
    ranking = np.argsort(by_group[firsts + lengths - 1] + (lengths < size) * len(groups))
    firsts, lengths = firsts[ranking], lengths[ranking]
    starts = np.concatenate(([0], np.cumsum(lengths)))
    return by_group[np.repeat(firsts - starts[:-1], lengths) + np.arange(len(groups))], starts
