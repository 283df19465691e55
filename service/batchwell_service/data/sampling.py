"""Draws an epoch that is not just every row once: a mix, a balance, a size or windows.

A source, or each value of `balance` in it, goes through its rows in endless passes, and an epoch
takes the next stretch of them. Checkpoints rest on the outcome, so it must never change.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.lazy_arrays import counting, pieces, taken
from batchwell_service.data.shuffle import hashed, permutation, ramps, salt_of, stable_order

MAX_EPOCH_SIZE = 2**31 - 1
_EPOCHS = 2**31  # after which the passes start again, so that positions fit in 64 bits
_FEW_PASSES = 16
_TURNS, _PASSES, _BLOCKS, _VALUES, _ROUNDS = range(5)  # each has salts of its own


class Blocks(NamedTuple):
    """Runs of items that are fetched together, of which a machine can hold only some."""

    firsts: Array  # each one's first item in its source
    sizes: Array  # in bytes
    window: int  # how many bytes of them are shuffled together


class Share(NamedTuple):
    """One source's part in an epoch."""

    first: int = 0  # of its items
    weight: int | None = None  # without one, its rows count
    blocks: Blocks | None = None


def by_source(items: Array, shares: list[Share]) -> Iterator[Array]:
    """For each source, which of these items are its own."""
    for first, end in itertools.pairwise([*(share.first for share in shares), 2**62]):
        yield (first <= items) & (items < end)


@dataclass(frozen=True)
class Sampling:
    items: Array  # for each row
    shares: list[Share]
    values: Array | None = None  # for each item, a number for its value of `balance`
    size: int | None = None  # without one, as many samples as there are rows

    def draw(self, rows: Array, seed: int | None, epoch: int) -> tuple[Array, Array | None]:
        """Each sample's row and, if there are windows, its window. Without a seed, in order."""
        size, epoch = self.size or len(rows), epoch % _EPOCHS
        if len(self.shares) == 1 and not self.shares[0].blocks:  # which spares several copies
            return np.asarray(_Stream(self, 0, rows, seed).stretch(epoch, size)[0], np.int64), None
        members = self.rows_by_source(rows)
        present = [number for number, own in enumerate(members) if len(own)]
        weights = [self.shares[number].weight or len(members[number]) for number in present]
        turns = _turns(weights, size, seed, epoch)
        drawn, begins_window = np.empty(size, np.int64), np.zeros(size, bool)
        for turn, number in enumerate(present):
            if count := np.count_nonzero(is_turn := turns == turn):
                stream = _Stream(self, number, members[number], seed)
                drawn[is_turn], windows = stream.stretch(epoch, int(count))
                if windows is not None:
                    begins_window[is_turn] = np.diff(windows, prepend=windows[0]) != 0
        return drawn, np.cumsum(begins_window) if begins_window.any() else None

    def rows_by_source(self, rows: Array) -> list[Array]:
        ends = np.array([share.first for share in self.shares[1:]], np.int64)
        sources = np.concatenate(
            [ends.searchsorted(self.items[some], "right").astype(np.uint8) for some in pieces(rows)]
        )
        places = (np.flatnonzero(sources == number) for number in range(len(self.shares)))
        return [np.asarray(taken(rows, own)) for own in places]


def _turns(weights: list[int], size: int, seed: int | None, epoch: int) -> Array:
    if len(weights) == 1:
        return np.zeros(size, np.uint8)
    from batchwell_service.data.turns import take_turns

    if seed is None:
        return take_turns(weights, np.zeros(size, np.uint32))
    salt = salt_of(seed, _TURNS, epoch)
    luck = [hashed(some, salt).astype(np.uint32) for some in pieces(counting(size))]
    return take_turns(weights, np.concatenate(luck))


class _Stream:
    """One source's rows without end. The values of `balance` take turns in it."""

    def __init__(self, sampling: Sampling, number: int, rows: Array, seed: int | None) -> None:
        self._sampling, self._number, self._seed = sampling, number, seed
        self._rows, self._sizes = rows, np.array([len(rows)])
        self._blocks = sampling.shares[number].blocks
        if sampling.values is not None:
            values = np.concatenate([sampling.values[sampling.items[it]] for it in pieces(rows)])
            if seed is not None:  # or an epoch's odd samples would go to neighbouring values
                values = permutation(values.max() + 1, seed, _VALUES, number)[values]
            sizes = np.bincount(values)
            self._rows, self._sizes = rows[stable_order(values)], sizes[sizes > 0]

    def stretch(self, epoch: int, length: int) -> tuple[Array, Array | None]:
        """Rows, and their windows."""
        values, count = len(self._sizes), len(self._rows)
        if values == 1 and length <= _FEW_PASSES * count and not self._blocks:
            return self._plain_stretch(epoch * length, (epoch + 1) * length), None
        starts, ends = (
            (each * length + values - 1 - np.arange(values)) // values
            for each in (epoch, epoch + 1)
        )
        counts = ends - starts
        first_passes, skipped = np.divmod(starts, self._sizes)
        passes = np.where(counts > 0, -(-(skipped + counts) // self._sizes), 0)
        rows, windows = self._passes(first_passes, passes)
        lengths, rounds = passes * self._sizes, ramps(counts)
        places = np.repeat(np.cumsum(lengths) - lengths + skipped, counts) + rounds
        rows, windows = rows[places], None if windows is None else windows[places]
        if values == 1:
            return rows, windows
        del places  # here and below, since each takes 8 bytes for every sample
        rounds = rounds.astype(np.min_scalar_type(counts.max()))
        if self._seed is None:
            return rows[stable_order(rounds)], None
        salt = salt_of(self._seed, _ROUNDS, self._number, epoch)
        return rows[_shuffled_within(rounds, hashed(counting(length), salt))], None

    def _plain_stretch(self, start: int, end: int) -> Array:
        """The same rows as the general way gives, in a third of its time and memory."""
        count, parts = len(self._rows), []
        for number in range(start // count, -(-end // count)):
            order = counting(count)
            if self._seed is not None:
                order = _by_keys(hashed(order, salt_of(self._seed, _PASSES, self._number, number)))
            parts.append(self._rows[order[max(start - number * count, 0) : end - number * count]])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _passes(self, firsts: Array, counts: Array) -> tuple[Array, Array | None]:
        """For each value in turn, so many passes through its rows."""
        numbers = np.repeat(firsts, counts) + ramps(counts)
        lengths = np.repeat(self._sizes, counts)
        begins = np.repeat(np.cumsum(self._sizes) - self._sizes, counts)
        places = ramps(lengths)
        places += np.repeat(begins, lengths)
        rows, windows = self._rows[places], None
        runs = np.repeat(np.arange(len(lengths), dtype=np.min_scalar_type(len(lengths))), lengths)
        if self._blocks:
            runs = windows = self._windows(self._blocks, numbers)
        if self._seed is None:
            return rows, windows
        salts = np.repeat(salt_of(self._seed, _PASSES, self._number, numbers), lengths)
        keys = hashed(places, salts)
        del places, salts
        order = _shuffled_within(runs, keys)
        return rows[order], None if windows is None else windows[order]

    def _windows(self, blocks: Blocks, passes: Array) -> Array:
        """Of each row in each of these passes. A source with blocks is never balanced."""
        items = self._sampling.items[self._rows] - self._sampling.shares[self._number].first
        of_rows = np.searchsorted(blocks.firsts, items, "right") - 1
        used, of_rows = np.unique(of_rows, return_inverse=True)
        found, count = [], 0
        for number in passes.tolist():
            order = np.arange(len(used))
            if self._seed is not None:
                order = permutation(len(used), self._seed, _BLOCKS, self._number, number)
            sizes = blocks.sizes[used[order]]
            # Of one size, so that no small last window ends up with a single block's classes.
            even = -(-sizes.sum() // -(-sizes.sum() // blocks.window))
            windows = np.empty_like(order)
            windows[order] = count + (np.cumsum(sizes) - sizes) // even
            found.append(windows[of_rows])
            count = int(windows.max()) + 1
        return np.concatenate(found)


def _by_keys(keys: Array) -> Array:
    """The order that sorts by the keys' upper halves, which it overwrites."""
    for some, places in zip(pieces(keys), pieces(counting(len(keys))), strict=True):
        some &= np.uint64(0xFFFFFFFF << 32)
        some |= places.view(np.uint64)
    keys.sort()  # several times quicker than argsort
    keys &= np.uint64(0xFFFFFFFF)
    return keys.view(np.int64)


def _shuffled_within(runs: Array, keys: Array) -> Array:
    order = _by_keys(keys)
    return order[stable_order(runs[order])]
