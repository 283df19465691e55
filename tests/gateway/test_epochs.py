"""A large epoch is put in order once, and in nobody else's way."""

import asyncio
import threading

import numpy as np

from batchwell_service.data.plan import Grouping, Plan
from batchwell_service.gateway.epochs import EpochCache


def test_a_slow_order_holds_up_no_other_however_many_wait_for_it():
    may_end, calls = threading.Event(), []

    def regroup(rows, *_):
        calls.append(may_end.wait(60))
        return np.zeros(len(rows), int)

    async def run():
        cache = EpochCache()
        slow = Plan(8, np.zeros(8, int), True, 0, 2, False, Grouping(regroup=regroup))
        ranks = [asyncio.create_task(cache.get("slow", slow, 0)) for _ in range(200)]
        await asyncio.sleep(0)
        quick = await cache.get("quick", Plan(8, None, True, 0, 2, False), 0)
        assert quick.step_at(0) and not any(rank.done() for rank in ranks)
        ranks.pop(0).cancel()
        may_end.set()
        return await asyncio.gather(*ranks)

    assert len(set(asyncio.run(run()))) == 1 and calls == [True]
