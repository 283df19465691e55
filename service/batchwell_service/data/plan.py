"""The order of an epoch, cut into global steps. Pure: no I/O, no clock, no state.

A checkpoint is a position in this order, so the order must be the same in every release.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.lazy_arrays import counting
from batchwell_service.data.sampling import Sampling
from batchwell_service.data.shuffle import permutation_at, ramps, stable_order

_WHOLE = 1 << 24  # so many rows are put in order quicker than a compiled kernel is loaded
_STRETCH = 1 << 21
_MOST_STRETCHES = 64  # each takes a pass over all rows' keys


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
    sampling: Sampling | None = None  # without it, an epoch has every row once

    def __len__(self) -> int:
        return self.rows if isinstance(self.rows, int) else len(self.rows)

    @property
    def samples(self) -> int:
        """In an epoch."""
        return (self.sampling and self.sampling.size) or len(self)

    def listed_rows(self) -> Array:
        return np.arange(self.rows) if isinstance(self.rows, int) else self.rows

    @property
    def batch_rows(self) -> int:
        """How many rows are taken from a group at a time."""
        return self.global_batch_size // self.batches_per_step

    @property
    def drops_leftovers(self) -> bool:
        leftovers = self.grouping.leftovers
        return self.drop_last if leftovers in ("keep", "merge") else leftovers == "drop"

    def groups_in(self, epoch: int, rows: Array | None = None) -> Array | None:
        """The group of each of these rows, or of the plan's."""
        if self.groups is None:
            return None
        rows, regroup = self.listed_rows() if rows is None else rows, self.grouping.regroup
        return regroup(rows, self.batch_rows, self.seed, epoch) if regroup else self.groups[rows]

    def step_count(self) -> int:
        if self.sampling and self.groups is not None:
            return self._count_steps(self._draw(self.first_epoch).pools)
        return self._count_steps(self.groups_in(self.first_epoch))

    def _count_steps(self, groups: Array | None) -> int:
        counts = np.array([self.samples]) if groups is None else np.bincount(groups)
        if self.drops_leftovers:
            batches = int((counts // self.batch_rows).sum())
            small = int(((counts > 0) & (counts < self.batch_rows)).sum())
            if not small or self.grouping.leftovers != "merge":
                return batches // self.batches_per_step
            batches += small
        else:
            batches = int((-(-counts // self.batch_rows)).sum())
        return -(-batches // self.batches_per_step)

    def stretch_at(self, position: int) -> range:
        """The positions around this one that are put in order together."""
        if self.sampling or self.groups is not None or len(self) <= _WHOLE:
            return range(self.samples)
        length = max(_STRETCH, -(-len(self) // _MOST_STRETCHES), self.global_batch_size)
        start = min(position, len(self) - 1) // length * length
        return range(start, min(start + length, len(self)))

    def _draw(self, epoch: int, stretch: range | None = None) -> "_Draws":
        if not self.sampling:
            places = range(len(self))
            if stretch:  # whose last step may reach beyond it
                places = places[stretch.start : stretch.stop + self.global_batch_size]
            order = (
                permutation_at(places, len(self), self.seed, epoch)
                if self.shuffle
                else np.arange(places.start, places.stop)
            )
            rows = order if isinstance(self.rows, int) else self.rows[order]
            groups = self.groups_in(epoch)
            return _Draws(rows, None if groups is None else groups[order])
        seed = self.seed if self.shuffle else None
        listed = counting(self.rows) if isinstance(self.rows, int) else self.rows
        rows, windows = self.sampling.draw(listed, seed, epoch)
        if windows is None or self.groups is None:
            return _Draws(rows, self.groups_in(epoch, rows))
        stretches = np.split(rows, np.flatnonzero(np.diff(windows)) + 1)
        each: list[Any] = [self.groups_in(epoch, stretch) for stretch in stretches]
        return _Draws(rows, np.concatenate(each), windows)

    def epoch(self, number: int, stretch: range | None = None) -> "Epoch":
        """With a `stretch` from `stretch_at`, it has only the steps that begin in that."""
        drawn = self._draw(number, stretch)
        if not (steps := self._count_steps(drawn.pools)):
            is_by_option = self.grouping.leftovers == "drop"
            cause = "leftovers: drop" if is_by_option else "drop_last or forever()"
            raise InvalidInput(
                f"an epoch has no steps: {self.samples} rows fill no global batch of "
                f"{self.global_batch_size}, and {cause} leaves out the rest; lower batch_size"
            )
        return Epoch(self, number, drawn, steps, stretch.start if stretch else 0)


class _Draws(NamedTuple):
    """An epoch's samples, in the order of the shuffle."""

    rows: Array
    groups: Array | None
    windows: Array | None = None  # a batch stays within one, while its rows are at hand

    @property
    def pools(self) -> Array | None:
        """Numbers the samples that may share a batch."""
        if self.groups is None or self.windows is None:
            return self.groups
        return np.asarray(self.windows * (int(self.groups.max()) + 1) + self.groups)


class Epoch:
    def __init__(self, plan: Plan, number: int, drawn: _Draws, steps: int, first: int) -> None:
        """`first` is the position of the first that is `drawn`."""
        self.number, self._steps, self._first = number, steps, first
        self._plan, self._order, self._groups = plan, drawn.rows, drawn.groups
        self._least = plan.global_batch_size if plan.drops_leftovers else 1
        if (pools := drawn.pools) is not None:
            self._draws, self._batch_starts = _group(pools, drawn.windows, plan)
            self._starts = np.append(self._batch_starts[: -1 : plan.batches_per_step], len(pools))

    def step_at(self, position: int) -> Step | None:
        """The step that begins after `position` samples, if the epoch has one. Constant time."""
        if self._groups is not None:
            return self._grouped_step_at(position, self._groups)
        size, count = self._plan.global_batch_size, self._plan.samples
        end = min(position + size, count)
        if end - position < self._least:
            return None
        number, draws = -(-position // size), np.arange(position, end)
        last = count - end < self._least
        assert position >= self._first, "the step lies in an earlier stretch"
        rows = self._order[draws - self._first]
        return Step(self.number, number, position, end, last, rows, draws, 0)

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


def _group(groups: Array, windows: Array | None, plan: Plan) -> tuple[Array, Array]:
    """The draws in step order, and where each batch starts in them.

    A group gives a batch each time that the shuffle has filled it. Leftovers come last in their
    window: with "merge", those that are a whole group ahead of the rest, which drop_last cuts off.
    """
    size, small_first = plan.batch_rows, plan.grouping.leftovers == "merge"
    by_group, place_in_group = stable_order(groups), ramps(np.bincount(groups))
    firsts = np.flatnonzero(place_in_group % size == 0)
    lengths = np.diff(firsts, append=len(groups))
    lateness = (lengths < size).astype(np.int64)
    if small_first:
        lateness *= 1 + (place_in_group[firsts] > 0)
    if windows is not None:
        is_cut_off = plan.drops_leftovers & (lateness > small_first)
        lateness += 3 * np.where(is_cut_off, windows[-1], windows[by_group[firsts]])
    ranking = np.argsort(by_group[firsts + lengths - 1] + lateness * len(groups))
    firsts, lengths = firsts[ranking], lengths[ranking]
    starts = np.concatenate(([0], np.cumsum(lengths)))
    return by_group[np.repeat(firsts - starts[:-1], lengths) + np.arange(len(groups))], starts
