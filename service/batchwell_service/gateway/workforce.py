"""Says which workers serve a pipeline, and why the others are turned away, and what slows them."""

import collections
from collections.abc import Iterable, Sequence

from batchwell import __version__
from batchwell.wire.errors import Changed
from batchwell_service.broker.base import WorkerInfo
from batchwell_service.broker.paces import is_slow
from batchwell_service.pipeline import Pipeline

_NEIGHBOURS_SHARE = 0.25


def process_count(workers: Iterable[WorkerInfo], queue: str) -> int:
    offers = (worker.offer_of(queue) for worker in workers if not worker.problem)
    return sum(offer.processes for offer in offers if offer)


def why_turned_away(worker: WorkerInfo, pipeline: Pipeline) -> str | None:
    """None if the worker serves the pipeline, or has none of that name."""
    offers = [offer for offer in worker.offers if offer.name == pipeline.name]
    if not offers or worker.serves(pipeline.queue):
        return None
    if worker.problem:
        return worker.problem
    if (own := worker.offer_of(pipeline.queue)) and own.refusal:
        return f"its processes cannot open it: {own.refusal.message}"
    if worker.version != __version__:
        return f"it runs version {worker.version} and the gateway {__version__}"
    if all(offer.data != pipeline.origin.source.index.content for offer in offers):
        return "its data differ from the gateway's"
    return "its options or code differ from the gateway's"


def refuse_if_lost(workers: Iterable[WorkerInfo], pipeline: Pipeline) -> None:
    """Raises if all that had this version have found that they cannot have it again."""
    offers = filter(None, (worker.offer_of(pipeline.queue) for worker in workers))
    refusals = [offer.refusal for offer in offers]
    if refusals and all(each and each.code in ("changed", "invalid") for each in refusals):
        assert refusals[0]
        raise Changed(
            f"version {pipeline.version} of {pipeline.name!r} cannot be kept: "
            f"{refusals[0].message}. Run `batchwell reload` or restart, and make a new loader"
        )


def why_no_workers(workers: Sequence[WorkerInfo], pipeline: Pipeline) -> str | None:
    """None if there are some."""
    if process_count(workers, pipeline.queue):
        return None
    if any(worker.serves(pipeline.queue) for worker in workers):
        return "the worker processes are starting; if that lasts, see their log"
    for worker in workers:
        if reason := why_turned_away(worker, pipeline):
            advice = "; give it the same release, data and pipelines file, and reload"
            if worker.problem or worker.offer_of(pipeline.queue):
                advice = ""
            return (
                f"no workers serve {pipeline.name!r}: {worker.id} is turned away because "
                f"{reason}{advice}"
            )
    return (
        f"no workers serve {pipeline.name!r}; start `batchwell worker` with the same pipelines "
        "file and Redis"
    )


def slow_worker(workers: Sequence[WorkerInfo], queue: str) -> str | None:
    slow = [(worker.slowness[queue], worker.id) for worker in workers if is_slow(worker, queue)]
    if not slow:
        return None
    ratio, name = max(slow)
    return (
        f"The worker {name} takes {ratio:,.0f} times as long as the others, and gets only work "
        "that can wait; check its machine."
    )


def neighbour(workers: Sequence[WorkerInfo], pipeline: str) -> str | None:
    """The other pipeline that takes most of the time of this one's workers, if that is much."""
    seconds: dict[str, float] = collections.defaultdict(float)
    for worker in workers:
        if any(offer.name == pipeline for offer in worker.offers):
            for work in worker.work:
                seconds[work.pipeline] += work.seconds
    total = sum(seconds.values())
    most, name = max(
        ((s, name) for name, s in seconds.items() if name != pipeline), default=(0, "")
    )
    if most <= _NEIGHBOURS_SHARE * total:
        return None
    return f"The pipeline {name!r} takes {most / total:.0%} of their time, and may need its own."
