"""Shares an epoch's order among the streams that follow it, such as one job's ranks."""

import threading
import weakref

from batchwell_service.data.plan import Epoch, Plan


class EpochCache:
    def __init__(self) -> None:
        self._epochs: weakref.WeakValueDictionary[object, Epoch] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, plan_fingerprint: str, plan: Plan, number: int) -> Epoch:
        order = (plan.shuffle, plan.seed, plan.global_batch_size, plan.drop_last)
        key = (plan_fingerprint, *order, plan.batches_per_step, number)
        if epoch := self._epochs.get(key):
            return epoch
        with self._lock:
            epoch = self._epochs[key] = self._epochs.get(key) or plan.epoch(number)
        return epoch
