import collections
import dataclasses
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell_service.base import lazy_arrays
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data import shuffle
from batchwell_service.data.plan import Grouping, Plan
from batchwell_service.data.sampling import Blocks, Sampling, Share
from tests.data.test_plan import steps_of

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
seeds = st.integers(0, 2**64 - 1)


@st.composite
def samplings(draw, balanced=None, windowed=None):
    counts = draw(st.lists(st.integers(1, 25), min_size=1, max_size=5))
    is_balanced = draw(st.booleans()) if balanced is None else balanced
    has_windows = not is_balanced and (draw(st.booleans()) if windowed is None else windowed)
    shares, total = [], 0
    for count in counts:
        firsts = np.arange(0, count, draw(st.integers(1, 4)))
        blocks = Blocks(firsts, np.full(len(firsts), 10), draw(st.integers(10, 40)))
        shares.append(Share(total, draw(st.integers(1, 50)), blocks if has_windows else None))
        total += count
    values = np.array(draw(st.lists(st.integers(0, 5), min_size=total, max_size=total)))
    return Sampling(
        np.arange(total),
        shares,
        values if is_balanced else None,
        draw(st.none() | st.integers(1, 120)),
    )


def source_of(sampling, rows):
    return np.searchsorted([share.first for share in sampling.shares], rows, "right") - 1


def assert_within_one(chosen, shares):
    for key, share in shares.items():
        counts = np.cumsum(chosen == key).tolist()
        assert all(abs(count - share * seen) < 1 for seen, count in enumerate(counts, 1))


@seeded
@given(samplings(), seeds | st.none(), st.integers(0, 2**62))
def test_shares_hold_at_every_point(sampling, seed, epoch):
    rows, _ = sampling.draw(sampling.items, seed, epoch)
    assert len(rows) == (sampling.size or len(sampling.items))
    total, sources = sum(share.weight for share in sampling.shares), source_of(sampling, rows)
    assert_within_one(
        sources, {n: Fraction(s.weight, total) for n, s in enumerate(sampling.shares)}
    )
    for number, own in enumerate(sampling.rows_by_source(sampling.items)):
        if sampling.values is not None:
            values = set(sampling.values[own].tolist())
            equal = dict.fromkeys(values, Fraction(1, len(values)))
            assert_within_one(sampling.values[rows[sources == number]], equal)


@seeded
@given(samplings(), seeds | st.none())
def test_all_rows_come_before_one_comes_again_across_epochs(sampling, seed):
    rows = np.concatenate([sampling.draw(sampling.items, seed, epoch)[0] for epoch in range(6)])
    values = np.zeros_like(sampling.items) if sampling.values is None else sampling.values
    streams = source_of(sampling, sampling.items) * 10 + values
    for stream in set(streams.tolist()):
        own, seen = np.flatnonzero(streams == stream), rows[streams[rows] == stream].tolist()
        for start in range(0, len(seen), len(own)):
            assert len(set(one_pass := seen[start : start + len(own)])) == len(one_pass)


@seeded
@given(samplings(balanced=True), seeds)
def test_the_odd_samples_of_a_balance_go_round(sampling, seed):
    sampling = replace(sampling, shares=[Share()])
    rows = np.concatenate([sampling.draw(sampling.items, seed, epoch)[0] for epoch in range(7)])
    assert np.ptp([(sampling.values[rows] == value).sum() for value in set(sampling.values)]) <= 1


@st.composite
def plans(draw, **kind):
    sampling = draw(samplings(**kind))
    count = len(sampling.items)
    groups = st.lists(st.integers(0, 3), min_size=count, max_size=count).map(np.array)
    return Plan(
        rows=draw(
            st.just(count)
            | st.lists(st.integers(0, count - 1), min_size=1, unique=True).map(np.array)
        ),
        groups=(groups := draw(st.none() | groups)),
        shuffle=draw(st.booleans()),
        seed=draw(seeds),
        global_batch_size=4 * draw(st.integers(1, 3)),
        drop_last=False,
        grouping=Grouping(
            draw(st.sampled_from(["keep"] if groups is None else ["keep", "merge", "pad"]))
        ),
        first_epoch=draw(st.integers(0, 5)),
        sampling=sampling,
    )


def delivered(plan, world_size, position=0):
    """For each step, the (row, draw) pairs that its ranks get as valid."""
    size = plan.global_batch_size // world_size
    for step in steps_of(plan, plan.first_epoch, position):
        shares = [step.share(rank, world_size, size) for rank in range(world_size)]
        rows, draws, valid = (np.concatenate(column) for column in zip(*shares, strict=True))
        assert plan.groups is None or set(plan.groups[rows]) == {step.group}
        yield step.end, sorted(zip(rows[valid].tolist(), draws[valid].tolist(), strict=True))


@seeded
@given(plans(), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]), st.data())
def test_a_resume_on_other_ranks_gives_each_draw_once_also_in_groups(plan, before, after, data):
    steps = list(delivered(plan, before))
    assert len(steps) == plan.step_count()
    done = data.draw(st.integers(1, len(steps)))
    assert list(delivered(plan, after, steps[done - 1][0])) == steps[done:]
    pairs = sorted((pair for _, pairs in steps for pair in pairs), key=lambda pair: pair[1])
    seed = plan.seed if plan.shuffle else None
    drawn, _ = plan.sampling.draw(plan.listed_rows(), seed, plan.first_epoch)
    assert pairs == list(zip(drawn.tolist(), range(plan.samples), strict=True))


@seeded
@given(plans(balanced=False, windowed=True), st.booleans())
def test_a_block_is_done_with_before_the_window_after_next(plan, drop_last):
    share = plan.sampling.shares[0]
    count = (plan.sampling.shares[1:] or [Share(len(plan.sampling.items))])[0].first
    sampling = Sampling(np.arange(count), [share])
    plan = replace(plan, rows=count, sampling=sampling, shuffle=True, drop_last=drop_last)
    steps = steps_of(plan, plan.first_epoch) if plan.step_count() else []
    assert len(steps) == plan.step_count()
    live = collections.defaultdict(list)
    for step in steps:
        for block in np.searchsorted(share.blocks.firsts, step.rows, "right").tolist():
            live[block].append(step.number)
    for step in steps:
        held = sum(numbers[0] <= step.number <= numbers[-1] for numbers in live.values())
        # A step that is not grouped may reach across windows.
        assert held <= -(-share.blocks.window // 10) + (
            len(step.rows) if plan.groups is None else 0
        )


def test_no_rank_is_left_with_one_source_or_class():
    items = np.arange(4000)
    for sampling in (
        Sampling(items, [Share(0, 1), Share(2000, 1)]),
        Sampling(items, [Share(0, 1), Share(2000, 3)]),
        Sampling(items, [Share()], values=items // 2000),
    ):
        is_second = sampling.draw(items, 0, 0)[0] >= 2000
        assert np.ptp(is_second.reshape(-1, 4).mean(axis=0)) < 0.08


def test_passes_and_epochs_have_orders_of_their_own():
    sampling = Sampling(np.arange(20), [Share()], size=40)
    passes = [
        p
        for seed in (0, 1)
        for e in (0, 1)
        for p in sampling.draw(np.arange(20), seed, e)[0].reshape(2, 20)
    ]
    assert len({tuple(each) for each in passes}) == 8


@seeded
@given(samplings(), seeds | st.none(), st.integers(0, 9))
def test_long_sets_are_drawn_in_pieces_as_short_ones_are_at_once(sampling, seed, epoch):
    short = sampling.draw(sampling.items, seed, epoch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy_arrays, "LONG", 0)
        patch.setattr(lazy_arrays, "_PIECE", 7)
        patch.setattr(shuffle, "_MIXED_AT_ONCE", 5)
        rows = lazy_arrays.counting(len(sampling.items))
        long = dataclasses.replace(sampling, items=rows).draw(rows, seed, epoch)
    np.testing.assert_equal(long, short)


def test_the_order_is_pinned():
    """Stored checkpoints depend on these values. They must never be edited."""
    items = np.arange(1000)
    blocks = Blocks(np.arange(0, 300, 10), np.arange(30) + 5, 100)
    mixed = Sampling(items, [Share(0, 7, blocks), Share(300, 2), Share(900, 4)], size=2500)
    balanced = Sampling(items, [Share(0, 1), Share(300, 2)], values=items % 7 % 4)
    assert [
        fingerprint(*mixed.draw(items, 42, 3)),
        fingerprint(balanced.draw(items, 42, 3)[0]),
    ] == ["9017cc626e3d3a72713c88d4b7294f79", "69bf40adfce76555d4b2629ecdc6f5a7"]
