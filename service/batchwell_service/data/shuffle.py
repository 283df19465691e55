"""Shuffles by sorting hashed keys, since numpy does not promise that its own stays the same.

A checkpoint is a position in such an order, so none of this may ever change.
"""

import math

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.base.hashing import GOLDEN_RATIO, MULTIPLIERS, SHIFTS
from batchwell_service.base.lazy_arrays import counting

_MIXED_AT_ONCE = 1 << 15  # so many stay in the CPU's cache
_KEYS = 2**64
_MARGIN = 4  # times the root of the count, which is eight standard deviations of a key's place


def _mix(values: Array) -> Array:
    """SplitMix64's finaliser: a bijection on uint64, so distinct inputs never tie."""
    values ^= values >> np.uint64(SHIFTS[0])
    values *= np.uint64(MULTIPLIERS[0])
    values ^= values >> np.uint64(SHIFTS[1])
    values *= np.uint64(MULTIPLIERS[1])
    values ^= values >> np.uint64(SHIFTS[2])
    return values


def _unhashed(keys: Array, salt: Array) -> Array:
    """Undoes `hashed`, in place. Sorting keys and undoing them is quicker than an argsort."""
    inverses = [np.uint64(pow(each, -1, _KEYS)) for each in (GOLDEN_RATIO, *MULTIPLIERS)]
    for start in range(0, len(keys), _MIXED_AT_ONCE):
        some = keys[start : start + _MIXED_AT_ONCE]
        for step in (2, 1, 0):
            some ^= some >> np.uint64(SHIFTS[step])
            some ^= some >> np.uint64(2 * SHIFTS[step])
            if not step:
                some -= salt
            some *= inverses[step]
    return keys.view(np.int64)


def salt_of(seed: int, *words: int | Array) -> Array:
    """A word may be an array, which gives a salt for each of its numbers."""
    salt = _mix(np.array([seed ^ GOLDEN_RATIO], np.uint64))
    for word in words:
        salt = _mix(salt + np.asarray(word, np.uint64))
    return salt


def hashed(numbers: Array, salt: Array) -> Array:
    """`salt` is one for all, or one for each."""
    keys, salts = np.empty(len(numbers), np.uint64), np.broadcast_to(salt, len(numbers))
    for start in range(0, len(keys), _MIXED_AT_ONCE):
        some = keys[at := slice(start, start + _MIXED_AT_ONCE)]
        some[:] = numbers[at]
        some *= np.uint64(GOLDEN_RATIO)
        some += salts[at]
        _mix(some)
    return keys


def permutation(count: int, seed: int, *words: int) -> Array:
    """The numbers below `count`, in the order of their keys."""
    salt = salt_of(seed, *words)
    keys = hashed(counting(count), salt)
    keys.sort()
    return _unhashed(keys, salt)


def permutation_at(places: range, count: int, seed: int, *words: int) -> Array:
    """These places of `permutation`, with memory for little more than them.

    Keys are uniform, so a key's value tells its place to within a margin. The result is exact
    all the same: the keys are counted, and a margin that was too small is widened.
    """
    if len(places) == count:
        return permutation(count, seed, *words)
    from batchwell_service.data.key_range import pick_keys

    salt, margin = salt_of(seed, *words), _MARGIN * math.isqrt(count)
    while True:
        least = max((places.start - margin) * _KEYS // count, 0)
        most = min((places.stop + margin) * _KEYS // count, _KEYS - 1)
        keys = np.empty(len(places) + 4 * margin, np.uint64)
        below, within = pick_keys(count, salt[0], np.uint64(least), np.uint64(most), keys)
        if below <= places.start and places.stop <= below + within and within <= len(keys):
            keys[:within].sort()
            return _unhashed(keys[places.start - below : places.stop - below], salt)
        margin = 2 * margin + 1


def stable_order(numbers: Array) -> Array:
    """Of numbers from 0. numpy sorts narrow integers in linear time."""
    return np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")


def ramps(lengths: Array) -> Array:
    """Counts from 0 up to each length in turn."""
    places: Array = np.arange(lengths.sum())
    places -= np.repeat(np.cumsum(lengths) - lengths, lengths)
    return places
