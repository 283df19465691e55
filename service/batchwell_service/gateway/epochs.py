"""Shares an epoch's order among the streams that follow it, such as one job's ranks."""

import asyncio
import contextlib
import weakref

from batchwell_service.base.threads import on_daemon_thread
from batchwell_service.data.plan import Epoch, Plan

_LARGE_SAMPLES = 1 << 20
_LARGE_AT_ONCE = 4  # each takes a core, and several times its order's memory


class EpochCache:
    """Each order is made on a thread of its own, so that a large one holds up no other."""

    def __init__(self) -> None:
        self._epochs: weakref.WeakValueDictionary[object, Epoch] = weakref.WeakValueDictionary()
        self._ordering: dict[object, asyncio.Task[Epoch]] = {}
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)

    async def get(self, plan_fingerprint: str, plan: Plan, number: int, stretch: range) -> Epoch:
        order = (plan.shuffle, plan.seed, plan.global_batch_size, plan.drop_last)
        key = (plan_fingerprint, *order, plan.batches_per_step, number, stretch)
        if epoch := self._epochs.get(key):
            return epoch
        if key not in self._ordering:
            ordering = asyncio.create_task(self._order(key, plan, number, stretch))
            self._ordering[key] = ordering
            # Its streams may all have ended by the time that it fails.
            ordering.add_done_callback(lambda it: it.cancelled() or it.exception())
        return await asyncio.shield(self._ordering[key])

    async def _order(self, key: object, plan: Plan, number: int, stretch: range) -> Epoch:
        try:
            async with self._large if plan.samples > _LARGE_SAMPLES else contextlib.nullcontext():
                epoch = self._epochs[key] = await on_daemon_thread(plan.epoch, number, stretch)
            return epoch
        finally:
            del self._ordering[key]
