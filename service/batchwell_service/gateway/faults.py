"""Says why a batch does not come, where that is more than the time that it takes."""

from batchwell_service.gateway.tickets import Ticket, Tickets
from batchwell_service.gateway.verdict import Verdict
from batchwell_service.gateway.workforce import why_no_workers
from batchwell_service.pipeline import Pipeline, Variant


def fault_of(
    ticket: Ticket, tickets: Tickets, pipeline: Pipeline, variant: Variant
) -> Verdict | None:
    workers = tickets.survey.workers
    if tickets.problem:
        return Verdict("delivery", tickets.problem)
    if reason := why_no_workers(workers, pipeline):
        return Verdict("workers", reason)
    if ticket.trouble:
        return Verdict("fault", ticket.trouble)
    for worker in workers:
        for stall in worker.stalls:
            if stall.task == ticket.task.id:
                return Verdict(
                    "fault",
                    f"the worker {worker.id} has tried for {stall.seconds:.0f} s to read "
                    f"{variant.row_name(stall.row)}; check the storage",
                )
    return None
