"""A large epoch is put in order once, and in nobody else's way."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwell.wire.messages import Request
from batchwell_service.data import plan as planning
from batchwell_service.data.plan import Grouping, Plan
from batchwell_service.gateway import schedule as scheduling
from batchwell_service.gateway.epochs import EpochCache
from tests.data.test_plan import plans, seeded, steps_of


def test_a_slow_order_holds_up_no_other_however_many_wait_for_it():
    may_end, calls = threading.Event(), []

    def regroup(rows, *_):
        calls.append(may_end.wait(60))
        return np.zeros(len(rows), int)

    async def run():
        cache = EpochCache()
        slow = Plan(8, np.zeros(8, int), True, 0, 2, False, Grouping(regroup=regroup))
        ranks = [asyncio.create_task(cache.get("slow", slow, 0, range(8))) for _ in range(200)]
        await asyncio.sleep(0)
        quick = await cache.get("quick", Plan(8, None, True, 0, 2, False), 0, range(8))
        assert quick.step_at(0) and not any(rank.done() for rank in ranks)
        ranks.pop(0).cancel()
        may_end.set()
        return await asyncio.gather(*ranks)

    assert len(set(asyncio.run(run()))) == 1 and calls == [True]


def scheduled(plan, count, stretch_length, position=0):
    """So many steps, and for each order that was asked for, how many steps had been given."""
    steps, asked = [], []

    def order(plan, number, stretch):
        asked.append((number, stretch.start, len(steps)))
        (made := asyncio.Future()).set_result(plan.epoch(number, stretch))
        return made

    async def run():
        request = Request("it", plan.global_batch_size, position=position)
        named = SimpleNamespace(name="it", queue="", output_fingerprint="", overrides="{}")
        schedule = scheduling.Schedule(request, named, named, plan, order)
        for _ in range(count):
            steps.append((await schedule.next()).step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "_WHOLE", 0)
        patch.setattr(planning, "_STRETCH", stretch_length)
        patch.setattr(scheduling, "_QUICK", 0)
        asyncio.run(run())
    return steps, asked


@seeded
@given(plans() | plans(grouped=False, drop_last=True), st.integers(1, 40), st.integers(0, 95))
def test_stretches_give_the_steps_of_whole_epochs_from_any_position(plan, length, position):
    if not plan.step_count():
        return
    position *= plan.groups is None
    whole = steps_of(plan, 0, position) + steps_of(plan, 1) + steps_of(plan, 2)
    steps, asked = scheduled(plan, len(whole), length, position)
    np.testing.assert_equal(steps, whole)
    assert len({each[:2] for each in asked}) == len(asked)


@pytest.mark.parametrize(
    ("plan", "expected"),
    [
        (Plan(100, None, True, 0, 10, False), [(0, 0, 0), (0, 40, 1), (0, 80, 5), (1, 0, 8)]),
        (Plan(85, None, True, 0, 10, True), [(0, 0, 0), (0, 40, 1), (1, 0, 5)]),
        (Plan(100, np.arange(100) % 2, True, 0, 10, False), [(0, 0, 0), (1, 0, 4)]),
    ],
)
def test_what_comes_next_is_put_in_order_from_the_middle_of_a_stretch(plan, expected):
    assert scheduled(plan, 9, 40)[1] == expected
