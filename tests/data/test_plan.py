import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwell
from batchwell_service.base.hashing import fingerprint
from batchwell_service.data import draws, shuffle
from batchwell_service.data.plan import Plan
from batchwell_service.data.shuffle import hashed, permutation, permutation_at, salt_of

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@st.composite
def plans(draw, grouped=None, drop_last=False):
    count = draw(st.integers(1, 90))
    subset = st.lists(st.integers(0, count - 1), min_size=1, unique=True).map(np.array)
    groups = st.lists(st.integers(0, 5), min_size=count, max_size=count).map(np.array)
    return Plan(
        rows=draw(st.just(count) | st.integers(1, count) | subset),
        groups=draw({None: st.none() | groups, False: st.none(), True: groups}[grouped]),
        shuffle=draw(st.booleans()),
        seed=draw(st.integers(0, 2**64 - 1)),
        global_batch_size=4 * draw(st.integers(1, 5)),
        drop_last=drop_last,
    )


def steps_of(plan, epoch=0, position=0):
    ordered, steps = plan.epoch(epoch), []
    while step := ordered.step_at(position):
        steps.append(step)
        position = step.end
    return steps


def rows_of(plan):
    return sorted(range(plan.rows) if isinstance(plan.rows, int) else plan.rows.tolist())


@seeded
@given(plans(), st.integers(0, 2**40))
def test_an_epoch_has_every_row_and_draw_once(plan, epoch):
    steps = steps_of(plan, epoch)
    assert sorted(np.concatenate([step.rows for step in steps])) == rows_of(plan)
    assert sorted(np.concatenate([step.draws for step in steps])) == list(range(len(plan)))
    assert [step.number for step in steps] == list(range(plan.step_count()))
    assert [step.last for step in steps] == [False] * (len(steps) - 1) + [True]


@seeded
@given(plans(drop_last=True))
def test_drop_last_leaves_only_full_steps(plan):
    if not plan.step_count():
        with pytest.raises(batchwell.Error, match="no steps"):
            plan.epoch(0)
        return
    steps = steps_of(plan)
    assert [len(step.rows) for step in steps] == [plan.global_batch_size] * plan.step_count()
    assert steps[-1].last


@seeded
@given(plans(), st.sampled_from([1, 2, 4]))
def test_ranks_share_each_step_exactly(plan, world_size):
    size = plan.global_batch_size // world_size
    for step in steps_of(plan):
        shares = [step.share(rank, world_size, size) for rank in range(world_size)]
        rows, places, valid = (np.concatenate(column) for column in zip(*shares, strict=True))
        pairs = sorted(zip(step.rows, step.draws, strict=True))
        assert sorted(zip(rows[valid], places[valid], strict=True)) == pairs
        assert set(rows) == set(step.rows)
        lengths = {len(share[0]) for share in shares}
        assert lengths == {len(step.rows) if world_size == 1 else size}
        assert np.ptp([share[2].sum() for share in shares]) <= 1


@seeded
@given(plans(grouped=True))
def test_a_step_holds_one_group_and_draws_come_from_the_plain_shuffle(plan):
    ungrouped = Plan(plan.rows, None, plan.shuffle, plan.seed, len(plan), False)
    (whole,) = steps_of(ungrouped)
    for step in steps_of(plan):
        assert set(plan.groups[step.rows]) == {step.group}
        assert np.array_equal(whole.rows[step.draws], step.rows)


@seeded
@given(plans(grouped=False), st.integers(1, 9), st.data())
def test_the_batch_size_may_change_at_any_step(plan, new_size, data):
    steps = steps_of(plan)
    done = steps[: data.draw(st.integers(1, len(steps)))]
    resized = Plan(plan.rows, None, plan.shuffle, plan.seed, new_size, False)
    joined = done + steps_of(resized, position=done[-1].end)
    assert [r for step in joined for r in step.rows] == [r for step in steps for r in step.rows]


def test_every_row_is_equally_likely_in_every_place():
    from scipy import stats  # here, since every runner imports every module

    orders = np.array([permutation(8, seed, epoch) for seed in range(60) for epoch in range(60)])
    for place in range(8):
        assert stats.chisquare(np.bincount(orders[:, place])).pvalue > 1e-3
    assert len({tuple(permutation(50, seed, 3 - seed)) for seed in range(4)}) == 4


@seeded
@given(st.integers(1, 70_000), st.integers(0, 2**64 - 1), st.integers(0, 2**62), st.data())
def test_any_places_of_the_shuffle_are_those_of_the_sorted_keys(count, seed, epoch, data):
    whole = np.argsort(hashed(np.arange(count), salt_of(seed, epoch)))
    assert np.array_equal(permutation(count, seed, epoch), whole)
    start = data.draw(st.integers(0, count - 1) | st.just(count - 1))
    end = data.draw(st.integers(start + 1, count) | st.sampled_from([start + 1, count]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shuffle, "_MARGIN", data.draw(st.sampled_from([0, 4])))  # 0 is too small
        found = permutation_at(range(start, end), count, seed, epoch)
    assert found.dtype == whole.dtype and np.array_equal(found, whole[start:end])


# Stored checkpoints depend on the values below. They must never be edited.


def test_the_shuffle_is_pinned():
    assert permutation(10, 0, 0).tolist() == [7, 0, 8, 2, 3, 1, 6, 9, 4, 5]
    assert permutation(10, 2**64 - 1, 7).tolist() == [6, 7, 4, 2, 1, 3, 0, 8, 5, 9]
    assert fingerprint(permutation(100_000, 42, 3)) == "66f666029f7c94b8627c3d6ac52128e5"


def test_a_stretch_of_a_long_shuffle_is_pinned():
    plan, position = Plan(20_000_000, None, True, 42, 1000, False), 6_291_000
    stretch = plan.stretch_at(position)
    assert len(stretch) < len(plan) / 8 and position < stretch.stop < position + 1000
    step = plan.epoch(3, stretch).step_at(position)
    assert fingerprint(step.rows) == "90355b85be4b2536891096d1373f13b7"


def test_the_grouped_order_is_pinned():
    plan = Plan(11, np.arange(11) % 3, True, 5, 3, False)
    assert [step.rows.tolist() for step in steps_of(plan, 1)] == [
        [1, 4, 7],
        [6, 3, 9],
        [5, 2, 8],
        [10],
        [0],
    ]


def test_the_draws_are_pinned():
    rng = draws.sample_rng(1, 2, 3)
    assert draws.uniform(rng, 0, 1) == 0.6010479920753866
    assert draws.integer(rng, -1000, 1000) == 108
    assert draws.truncated_normal(rng, 3) == pytest.approx(1.7182289804823314, abs=1e-12)
