"""The order of an epoch, cut into global steps. Pure: no I/O, no clock, no state.

A checkpoint is a position in this order, so the order must be the same in every release.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput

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


@dataclass(frozen=True)
class Grouping:
    """How groups become steps. A recipe that sets any of this names it in its signature."""

    # What becomes of a group's last, incomplete batch. "keep" ends it as an epoch ends.
    # So does "merge", but a group's only batch is padded where it would be dropped.
    leftovers: Literal["keep", "merge", "pad", "drop"] = "keep"
    same_shape: bool = True  # all ranks take a step from one group
    # (rows, rows in a batch, seed, epoch) -> these rows' groups in that epoch
    regroup: Callable[[Array, int, int, int], Array] | None = None


class Step(NamedTuple):
    """One global step: what all ranks together take at once."""

    epoch: int
    number: int
    start: int
    end: int
    last: bool
    rows: Array
    draws: Array  # each row's place in the shuffle, which seeds its sample
    group: int  # the first rank's
    padded: bool = False  # filled up even for a single rank
    # Where ranks have groups of their own: the (group, first place, end) of each one's rows.
    parts: tuple[tuple[int, int, int], ...] = ()

    def group_of(self, rank: int) -> int:
        return self.parts[rank % len(self.parts)][0] if self.parts else self.group

    def share(self, rank: int, world_size: int, batch_size: int) -> tuple[Array, Array, Array]:
        """A rank's (rows, draws, valid). Rows are dealt like cards, which spreads the repeats."""
        if self.parts:
            _, first, end = self.parts[rank % len(self.parts)]
            places = np.arange(batch_size)
            taken = first + places % (end - first)
            valid = (places < end - first) & (rank < len(self.parts))
            return self.rows[taken], self.draws[taken], valid
        count = len(self.rows)
        size = count if world_size == 1 and not self.padded else batch_size * world_size
        places = np.arange(rank, size, world_size)
        return self.rows[places % count], self.draws[places % count], places < count


@dataclass(frozen=True)
class Plan:
    """What fixes the global steps. The number of ranks is no part of it, if they share a group."""

    rows: Array | int  # the subset, or how many rows there are from 0
    groups: Array | None
    shuffle: bool
    seed: int
    global_batch_size: int
    drop_last: bool
    grouping: Grouping = field(default_factory=Grouping)
    batches_per_step: int = 1  # the number of ranks, where each has a group of its own
    first_epoch: int = 0  # the one that step_count() means, since regrouped epochs may differ

    def __len__(self) -> int:
        return self.rows if isinstance(self.rows, int) else len(self.rows)

    @property
    def batch_rows(self) -> int:
        """How many rows are taken from a group at a time."""
        return self.global_batch_size // self.batches_per_step

    @property
    def drops_leftovers(self) -> bool:
        leftovers = self.grouping.leftovers
        return self.drop_last if leftovers in ("keep", "merge") else leftovers == "drop"

    def groups_in(self, epoch: int) -> Array | None:
        """The group of each of the plan's rows."""
        if self.groups is None:
            return None
        rows = np.arange(self.rows) if isinstance(self.rows, int) else self.rows
        regroup = self.grouping.regroup
        return regroup(rows, self.batch_rows, self.seed, epoch) if regroup else self.groups[rows]

    def step_count(self) -> int:
        return self._count_steps(self.groups_in(self.first_epoch))

    def _count_steps(self, groups: Array | None) -> int:
        counts = np.array([len(self)]) if groups is None else np.bincount(groups)
        if self.drops_leftovers:
            batches = int((counts // self.batch_rows).sum())
            small = int(((counts > 0) & (counts < self.batch_rows)).sum())
            if not small or self.grouping.leftovers != "merge":
                return batches // self.batches_per_step
            batches += small
        else:
            batches = int((-(-counts // self.batch_rows)).sum())
        return -(-batches // self.batches_per_step)

    def epoch(self, number: int) -> "Epoch":
        groups = self.groups_in(number)
        if not self._count_steps(groups):
            is_by_option = self.grouping.leftovers == "drop"
            cause = "leftovers: drop" if is_by_option else "drop_last or forever()"
            raise InvalidInput(
                f"an epoch has no steps: {len(self)} rows fill no global batch of "
                f"{self.global_batch_size}, and {cause} leaves out the rest; lower batch_size"
            )
        order = permutation(len(self), self.seed, number) if self.shuffle else np.arange(len(self))
        rows = order if isinstance(self.rows, int) else self.rows[order]
        return Epoch(self, number, rows, None if groups is None else groups[order])


class Epoch:
    def __init__(self, plan: Plan, number: int, order: Array, groups: Array | None) -> None:
        """`order` holds each draw's row, and `groups` its group."""
        self.number = number
        self._plan, self._order, self._groups = plan, order, groups
        self._least = plan.global_batch_size if plan.drops_leftovers else 1
        if groups is not None:
            self._steps = plan._count_steps(groups)
            is_merged = plan.grouping.leftovers == "merge"
            self._draws, self._batch_starts = _group(groups, plan.batch_rows, is_merged)
            self._starts = np.append(self._batch_starts[: -1 : plan.batches_per_step], len(order))

    def step_at(self, position: int) -> Step | None:
        """The step that begins after `position` samples, if the epoch has one. Constant time."""
        if self._groups is not None:
            return self._grouped_step_at(position, self._groups)
        size, count = self._plan.global_batch_size, len(self._order)
        end = min(position + size, count)
        if end - position < self._least:
            return None
        number, draws = -(-position // size), np.arange(position, end)
        last = count - end < self._least
        return Step(self.number, number, position, end, last, self._order[draws], draws, 0)

    def _grouped_step_at(self, position: int, groups: Array) -> Step | None:
        starts, ranks = self._starts, self._plan.batches_per_step
        number = int(np.searchsorted(starts, position))
        if number >= len(starts) - 1:
            return None
        if starts[number] != position:
            raise InvalidInput(
                f"position {position} lies inside a step; resume with the global batch size "
                "that the checkpoint was saved with"
            )
        if number >= self._steps:
            return None
        end = int(starts[number + 1])
        draws = self._draws[position:end]
        edges = (self._batch_starts[number * ranks : (number + 1) * ranks + 1] - position).tolist()
        parts = tuple(zip(groups[draws[edges[:-1]]].tolist(), edges, edges[1:], strict=False))
        return Step(
            epoch=self.number,
            number=number,
            start=position,
            end=end,
            last=number + 1 == self._steps,
            rows=self._order[draws],
            draws=draws,
            group=parts[0][0],
            padded=self._plan.grouping.leftovers == "pad" or self._plan.drops_leftovers,
            parts=parts if ranks > 1 else (),
        )


def _group(groups: Array, size: int, small_first: bool) -> tuple[Array, Array]:
    """The draws in step order, and where each batch starts in them.

    A group gives a batch each time that the shuffle has filled it. Leftovers come last: with
    `small_first`, those that are a whole group ahead of the others, which drop_last cuts off.
    """
    counts = np.bincount(groups)
    # numpy sorts narrow integers in linear time.
    by_group = np.argsort(groups.astype(np.min_scalar_type(len(counts))), kind="stable")
    place_in_group = np.arange(len(groups)) - np.repeat(np.cumsum(counts) - counts, counts)
    firsts = np.flatnonzero(place_in_group % size == 0)
    lengths = np.diff(firsts, append=len(groups))
    lateness = (lengths < size).astype(np.int64)
    if small_first:
        lateness *= 1 + (place_in_group[firsts] > 0)
    ranking = np.argsort(by_group[firsts + lengths - 1] + lateness * len(groups))
    firsts, lengths = firsts[ranking], lengths[ranking]
    starts = np.concatenate(([0], np.cumsum(lengths)))
    return by_group[np.repeat(firsts - starts[:-1], lengths) + np.arange(len(groups))], starts
