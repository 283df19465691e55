"""Says which workers serve a pipeline, and why the others are turned away."""

from collections.abc import Iterable, Sequence

from batchwell import __version__
from batchwell_service.broker.base import WorkerInfo
from batchwell_service.pipeline import Pipeline


def serves(worker: WorkerInfo, queue: str) -> bool:
    return not worker.problem and any(offer.queue == queue for offer in worker.offers)


def process_count(workers: Iterable[WorkerInfo], queue: str) -> int:
    return sum(len(worker.pids) for worker in workers if serves(worker, queue))


def why_turned_away(worker: WorkerInfo, pipeline: Pipeline) -> str | None:
    """None if the worker serves the pipeline, or has none of that name."""
    offer = next((offer for offer in worker.offers if offer.name == pipeline.name), None)
    if offer is None or serves(worker, pipeline.queue):
        return None
    if worker.problem:
        return worker.problem
    if worker.version != __version__:
        return f"it runs version {worker.version} and the gateway {__version__}"
    if offer.data != pipeline.source.index.content:
        return "its data differ from the gateway's"
    return "its options or code differ from the gateway's"


def why_no_workers(workers: Sequence[WorkerInfo], pipeline: Pipeline) -> str | None:
    """None if there are some."""
    if process_count(workers, pipeline.queue):
        return None
    if any(serves(worker, pipeline.queue) for worker in workers):
        return "the worker processes are starting; if that lasts, see their log"
    for worker in workers:
        if reason := why_turned_away(worker, pipeline):
            advice = "" if worker.problem else "; give it the same release, data and pipelines file"
            return (
                f"no workers serve {pipeline.name!r}: {worker.id} is turned away because "
                f"{reason}{advice}"
            )
    return (
        f"no workers serve {pipeline.name!r}; start `batchwell worker` with the same pipelines "
        "file and Redis"
    )
