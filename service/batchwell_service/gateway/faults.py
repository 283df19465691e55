"""Says why a batch does not come, where that is more than the time that it takes."""

from collections.abc import Sequence

from batchwell_service.broker.base import WorkerInfo
from batchwell_service.broker.task import Task
from batchwell_service.gateway.tickets import Ticket, Tickets
from batchwell_service.gateway.verdict import Verdict
from batchwell_service.gateway.workforce import process_count, refuse_if_lost, why_no_workers
from batchwell_service.pipeline import Pipeline, Variant


def fault_of(
    ticket: Ticket, tickets: Tickets, pipeline: Pipeline, variant: Variant
) -> Verdict | None:
    """Raises Changed for one that never will."""
    workers = tickets.survey.workers
    if tickets.problem:
        return Verdict("delivery", tickets.problem)
    if reason := why_no_workers(workers, pipeline):
        refuse_if_lost(workers, pipeline)
        return Verdict("workers", reason)
    if reason := ticket.trouble or _stalled_read(workers, ticket.task, variant):
        return Verdict("fault", reason)
    return None


def _stalled_read(workers: Sequence[WorkerInfo], task: Task, variant: Variant) -> str | None:
    """The task's own, or another if such reads hold every process that could take the task."""
    stalls = [(w.id, stall) for w in workers if w.serves(task.queue) for stall in w.stalls]
    own = [(worker, stall) for worker, stall in stalls if stall.task == task.id]
    if not own and len(stalls) < process_count(workers, task.queue):
        return None
    worker, stall = (own or stalls)[0]
    is_alike = stall.variant == task.variant
    name = variant.row_name(stall.row) if is_alike else f"a sample of {stall.pipeline!r}"
    return (
        f"the worker {worker} has tried for {stall.seconds:.0f} s to read {name}; check the storage"
    )
