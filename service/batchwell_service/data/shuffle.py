"""Shuffles by sorting hashed keys, since numpy does not promise that its own stays the same.

A checkpoint is a position in such an order, so none of this may ever change.
"""

import numpy as np

from batchwell.wire.batch import Array

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_MIXED_AT_ONCE = 1 << 15  # so many stay in the CPU's cache


def _mix(values: Array) -> Array:
    """SplitMix64's finaliser: a bijection on uint64, so distinct inputs never tie."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def salt_of(seed: int, *words: int | Array) -> Array:
    """A word may be an array, which gives a salt for each of its numbers."""
    salt = _mix(np.array([seed ^ _GOLDEN_RATIO], np.uint64))
    for word in words:
        salt = _mix(salt + np.asarray(word, np.uint64))
    return salt


def hashed(numbers: Array, salt: Array) -> Array:
    keys = numbers.astype(np.uint64)
    keys *= np.uint64(_GOLDEN_RATIO)
    keys += salt
    for start in range(0, len(keys), _MIXED_AT_ONCE):
        _mix(keys[start : start + _MIXED_AT_ONCE])
    return keys


def permutation(count: int, seed: int, *words: int) -> Array:
    return np.argsort(
        hashed(np.arange(count, dtype=np.min_scalar_type(count)), salt_of(seed, *words))
    )


def stable_order(numbers: Array) -> Array:
    """Of numbers from 0. numpy sorts narrow integers in linear time."""
    return np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")


def ramps(lengths: Array) -> Array:
    """Counts from 0 up to each length in turn."""
    places: Array = np.arange(lengths.sum())
    places -= np.repeat(np.cumsum(lengths) - lengths, lengths)
    return places
