"""Stand-ins for long arrays of whole numbers, which work out only the values that are read."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from batchwell.wire.batch import Array

LONG = 1 << 20  # up to this length a real array is small, and quicker to read
_PIECE = 1 << 17  # a multiple of _WORD
_WORD = 64


class LazyArray(NDArrayOperatorsMixin, ABC):
    """Reads like a flat int64 array. Any other use than indexing makes that array."""

    dtype = np.dtype(np.int64)

    def __init__(self, length: int) -> None:
        self._length = length

    @abstractmethod
    def _at(self, places: Array) -> Array:
        """`places` are flat, within bounds, and its own to return."""

    def _between(self, start: int, end: int) -> Array:
        return self._at(np.arange(start, end))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            start, end, step = key.indices(len(self))
            if step == 1 and start < end:
                return self._between(start, end)
            key = np.arange(start, end, step)
        if isinstance(key, tuple) or (places := np.asarray(key)).dtype.kind not in "iu":
            return np.asarray(self)[key]
        flat = places.astype(np.int64).reshape(-1)
        if not len(flat):
            return flat.reshape(places.shape)
        if (least := flat.min()) < -len(self) or flat.max() >= len(self):
            raise IndexError(f"an index is out of bounds for an array of size {len(self)}")
        if least < 0:
            flat %= len(self)
        return self._at(flat).reshape(places.shape)[()]

    def __iter__(self) -> Iterator[Any]:
        for piece in pieces(self):
            yield from piece

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, LazyArray) for each in options.get("out", ())):
            raise ValueError("this array is read-only; change a copy of it")
        real = [np.asarray(each) if isinstance(each, LazyArray) else each for each in inputs]
        return getattr(ufunc, method)(*real, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._whole, name)

    @functools.cached_property
    def _whole(self) -> Array:
        """It is kept, since a recipe may call a method such as `searchsorted` for every sample."""
        whole = self[:]
        whole.flags.writeable = False
        return cast(Array, whole)


class _Counting(LazyArray):
    def _at(self, places: Array) -> Array:
        return places


class _Marked(LazyArray):
    """The places of the set bits."""

    def __init__(self, bits: Array, counts: Array) -> None:
        self._words = bits.reshape(-1, _WORD // 8)
        self._before = np.concatenate(([0], np.cumsum(counts, dtype=np.int64)))
        super().__init__(int(self._before[-1]))

    def _word_of(self, places: Any) -> Any:
        return self._before.searchsorted(places, "right") - 1

    def _between(self, start: int, end: int) -> Array:
        first, last = self._word_of([start, end - 1])
        found = np.flatnonzero(np.unpackbits(self._words[first : last + 1]).view(bool))
        found += first * _WORD
        return found[start - self._before[first] : end - self._before[first]]

    def _at(self, places: Array) -> Array:
        least, most = int(places.min()), int(places.max())
        if most - least < _WORD * len(places):
            places -= least
            return np.asarray(self._between(least, most + 1)[places])
        words = self._word_of(places)
        seen = np.unpackbits(self._words[words], axis=1).cumsum(axis=1, dtype=np.uint8)
        within = (seen > (places - self._before[words])[:, None]).argmax(axis=1)
        return np.asarray(words * _WORD + within)


class _Taken(LazyArray):
    def __init__(self, values: Array, places: Array) -> None:
        super().__init__(len(places))
        self._values, self._places = values, places

    def _between(self, start: int, end: int) -> Array:
        return np.asarray(self._values[self._places[start:end]], np.int64)

    def _at(self, places: Array) -> Array:
        return np.asarray(self._values[self._places[places]], np.int64)


def _if_long(array: LazyArray) -> Array:
    return cast(Array, array) if len(array) > LONG else np.asarray(array)


def counting(length: int) -> Array:
    """As `np.arange`."""
    return _if_long(_Counting(length))


def places_of(marks: Iterable[Array]) -> Array:
    """As `np.flatnonzero`, of the `pieces` of an array. It keeps two bits for each mark."""
    bits, counts = [np.zeros(0, np.uint8)], [np.zeros(0, np.uint8)]
    for piece in marks:
        padded = np.append(piece.astype(bool, copy=False), np.zeros(-len(piece) % _WORD, bool))
        bits.append(np.packbits(padded))
        counts.append(padded.view(np.uint8).reshape(-1, _WORD).sum(axis=1, dtype=np.uint8))
    return _if_long(_Marked(np.concatenate(bits), np.concatenate(counts)))


def taken(values: Array, places: Array) -> Array:
    """As `values[places]`, for whole numbers."""
    if isinstance(cast(object, values), _Counting):
        return places
    return cast(Array, _Taken(values, places)) if len(places) > LONG else values[places]


def as_int64(array: Array) -> Array:
    """It leaves a lazy one lazy."""
    return array if isinstance(cast(object, array), LazyArray) else np.asarray(array, np.int64)


def pieces(array: Array | LazyArray) -> Iterator[Array]:
    """Real arrays, small enough for the CPU's cache."""
    return (array[start : start + _PIECE] for start in range(0, len(array), _PIECE))
