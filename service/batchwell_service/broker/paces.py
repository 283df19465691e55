"""Tells the workers that are slower than the rest, from what each reports of itself."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from batchwell_service.broker.base import WorkerInfo

_NOTABLE, _SLOW = 1.5, 3.0  # times as long as the others
_LEAST_LAG_SECONDS = 0.001  # of a sample; below it, such ratios are chance


class _Paced(Protocol):
    slowness: dict[str, float]


def is_slow(worker: _Paced, queue: str) -> bool:
    """Such a worker gets only work that can wait."""
    return worker.slowness.get(queue, 1.0) >= _SLOW


def slowness_of(
    worker: WorkerInfo, workers: Sequence[WorkerInfo], before: Mapping[str, float]
) -> dict[str, float]:
    """By queue. A ratio stands until there is another, or no quicker worker is left."""
    found = {}
    for offer in worker.offers:
        others = [it for it in workers if it.id != worker.id and it.serves(offer.queue)]
        if any(other.pids and not is_slow(other, offer.queue) for other in others):
            ratio = _times_as_long(worker, others, offer.name) or before.get(offer.queue, 1.0)
            if ratio >= _NOTABLE:
                found[offer.queue] = ratio
    return found


def _times_as_long(worker: WorkerInfo, others: Sequence[WorkerInfo], pipeline: str) -> float | None:
    """Compares each one's quickest batch, so that a slow sample is not held against a worker."""
    ratios = []
    for own in worker.work:
        # An unfinished batch can show that a worker is slow, but never that another is quick.
        pace = min(filter(None, (own.best, own.at_least)), default=None)
        paces = [
            (work.best, len(each.pids))
            for each in others
            for work in each.work
            if work.variant == own.variant and work.best
        ]
        if own.pipeline == pipeline and pace and paces:
            usual = _usual([(pace, len(worker.pids)), *paces])
            ratios.append(pace / usual if pace - usual > _LEAST_LAG_SECONDS else 1.0)
    return min(ratios, default=None)


def _usual(paces: list[tuple[float, int]]) -> float:
    """The pace at which the median sample is made, given each one's processes."""
    left = sum(processes / seconds for seconds, processes in paces) / 2
    for seconds, processes in sorted(paces):
        if (left := left - processes / seconds) <= 0:
            break
    return seconds
