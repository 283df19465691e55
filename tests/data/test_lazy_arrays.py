"""A long selection is lazy, and reads and hashes as the real array does."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwell_service.base import lazy_arrays
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.lazy_arrays import LazyArray, counting, pieces, places_of, taken
from batchwell_service.data.selection import Selection
from tests.data.test_plan import seeded


@seeded
@given(st.integers(1, 3000), st.lists(st.sampled_from([0.02, 0.5, 1]), max_size=3), st.data())
def test_a_lazy_array_is_like_the_real_one(count, shares, data):
    rng = np.random.default_rng(count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy_arrays, "LONG", 0)
        patch.setattr(lazy_arrays, "_PIECE", 192)
        lazy, real = counting(count), np.arange(count)
        for share in shares:
            marks = rng.random(len(real)) < share
            marks[rng.integers(len(real))] = True
            lazy, real = taken(lazy, places_of(pieces(marks))), real[marks]
        assert isinstance(lazy, LazyArray) and len(lazy) == len(real)
        assert fingerprint("a", lazy, 1) == fingerprint("a", real, 1)
        place = st.integers(-len(real), len(real) - 1)
        keys = [
            data.draw(place),
            data.draw(st.lists(place)),
            data.draw(st.slices(len(real))),
            rng.integers(len(real), size=(2, 1)),
            real % 3 == 0,
        ]
        for key in keys:
            assert type(lazy[key]) is type(real[key]) and np.array_equal(lazy[key], real[key])
        assert list(lazy) == lazy.tolist() == real.tolist()
        assert np.array_equal(lazy % 7 < 3, real % 7 < 3)
        assert np.array_equal(np.arange(count)[lazy], real)
        assert np.searchsorted(lazy, count // 2) == np.searchsorted(real, count // 2)
        assert lazy.data.obj is lazy.data.obj  # not made anew for each sample
        with pytest.raises(ValueError, match="read-only"):
            lazy.sort()
        for beyond in (len(real), [-len(real) - 1]):
            with pytest.raises(IndexError):
                lazy[beyond]


def test_a_split_of_many_rows_is_chosen_and_hashed_in_less_than_a_byte_for_each():
    count = 8_000_000
    is_kept = np.ones(count, np.uint8)
    is_kept[::10] = 0
    tracemalloc.start()
    try:
        everything = Selection.of(count)
        split = everything.taking(places_of(pieces(is_kept)))
        found = fingerprint(everything.items, split.items, Selection.of(count, is_kept).items)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < count
    assert found == fingerprint(np.arange(count), *[np.flatnonzero(is_kept)] * 2)
