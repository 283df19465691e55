"""The answer of /v1/status. Its fields only grow; docs/monitoring.md explains them."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from batchwell import __version__
from batchwell_service.broker.base import WorkerInfo
from batchwell_service.gateway import verdict
from batchwell_service.gateway.meter import Meter
from batchwell_service.gateway.monitor import MAX_ID_CHARACTERS, STAGES, Monitor
from batchwell_service.gateway.tickets import Tickets
from batchwell_service.gateway.trainers import Trainer
from batchwell_service.gateway.workforce import (
    neighbour,
    process_count,
    slow_worker,
    why_turned_away,
)
from batchwell_service.pipeline import Pipeline


class Standing(NamedTuple):
    """How one entry of the pipelines file fares."""

    name: str
    pipeline: Pipeline | None  # what a new loader gets
    error: str | None = None  # why it is broken, or why its last reload failed
    note: str | None = None  # why new loaders get no version, or not the newest, though it is sound
    scanning: str | None = None
    old: Sequence[Pipeline] = ()

    @property
    def served(self) -> Pipeline | None:
        """One that was removed still has its running loaders."""
        return self.pipeline or (self.old[-1] if self.old else None)


def describe(
    standings: Sequence[Standing],
    tickets: Tickets,
    monitor: Monitor,
    streams: list[dict[str, Any]],
) -> dict[str, Any]:
    readers: dict[str, list[tuple[Trainer, verdict.Demand]]] = collections.defaultdict(list)
    for trainer in sorted(monitor.trainers.values(), key=lambda trainer: trainer.number):
        readers[trainer.request.pipeline].append((trainer, trainer.demand()))
    listed, trainers = [], []
    for standing in standings:
        name, supply = standing.name, supply_of(standing, tickets, monitor)
        demands = [demand for _, demand in readers[name]]
        listed.append(_pipeline(standing, monitor.pipelines[name], supply, demands))
        trainers += [_trainer(trainer, supply, demand) for trainer, demand in readers[name]]
    pipelines = [each.served for each in standings if each.served]
    return {
        "version": __version__,
        "verdict": most_pressing(listed),
        "broker": {"kind": tickets.broker.kind, "problem": tickets.problem},
        "held_bytes": tickets.held_bytes,
        "budget_bytes": tickets.budget,
        "backlog": tickets.backlog,
        "retries": dict(monitor.retries),
        "pipelines": listed,
        "workers": [_worker(worker, pipelines) for worker in tickets.survey.workers],
        "trainers": trainers,
        "streams": streams,
    }


def most_pressing(pipelines: Sequence[dict[str, Any]]) -> dict[str, Any]:
    verdicts = [it["verdict"] | {"pipeline": it["name"]} for it in pipelines if it["trainers"]]
    idle = verdict.IDLE.described() | {"pipeline": None}
    return min(verdicts, key=lambda each: verdict.BOUNDS.index(each["bound"]), default=idle)


def supply_of(standing: Standing, tickets: Tickets, monitor: Monitor) -> verdict.Supply:
    meter = monitor.pipelines[standing.name]
    workers, recent, pipeline = tickets.survey.workers, meter.recent(), standing.served
    return verdict.Supply(
        recent=recent,
        work=recent if recent["made_samples"] else meter.since((0.0, {})),
        processes=process_count(workers, pipeline.queue) if pipeline else 0,
        outage=tickets.standstill,
        slow_worker=slow_worker(workers, pipeline.queue) if pipeline else None,
        neighbour=neighbour(workers, standing.name),
        gateway_cpu=monitor.gateway.recent().share("cpu"),
    )


def _pipeline(
    standing: Standing, meter: Meter, supply: verdict.Supply, demands: Sequence[verdict.Demand]
) -> dict[str, Any]:
    return {
        "name": standing.name,
        "version": standing.pipeline and standing.pipeline.version,
        "old_versions": len(standing.old),
        "error": standing.error,
        "note": standing.note,
        "scanning": standing.scanning,
        "rows": len(standing.pipeline.default) if standing.pipeline else None,
        "bad_samples": int(meter.totals["bad_samples"]),
        **pace(supply, demands),
    }


def pace(supply: verdict.Supply, demands: Sequence[verdict.Demand]) -> dict[str, Any]:
    work = supply.work
    made, lookups = work["made_samples"], work["cache_hits"] + work["cache_misses"]
    return {
        "workers": supply.processes,
        "trainers": len(demands),
        "samples_per_second": sum(demand.samples_per_second for demand in demands),
        "bytes_per_second": sum(demand.recent.rate("bytes") for demand in demands),
        "busy_share": verdict.busy_share(supply.recent),
        "seconds_per_sample": {stage: work[stage] / made for stage in STAGES} if made else {},
        "cache_hit_share": work["cache_hits"] / lookups if lookups else None,
        "verdict": verdict.judge(supply, demands).described(),
    }


def _trainer(trainer: Trainer, supply: verdict.Supply, demand: verdict.Demand) -> dict[str, Any]:
    request = trainer.request
    return {
        "number": trainer.number,
        "id": request.trainer[:MAX_ID_CHARACTERS],
        "name": trainer.name,
        "pipeline": request.pipeline,
        "rank": request.rank,
        "world_size": request.world_size,
        "batch_size": request.batch_size,
        "epoch": trainer.epoch,
        "position": trainer.position,
        **faring(supply, demand),
    }


def faring(supply: verdict.Supply, demand: verdict.Demand) -> dict[str, Any]:
    return {
        "samples_per_second": demand.samples_per_second,
        "bytes_per_second": demand.recent.rate("bytes"),
        "wait_share": demand.wait_share,
        "verdict": verdict.judge(supply, [demand]).described(),
    }


def _worker(worker: WorkerInfo, pipelines: Sequence[Pipeline]) -> dict[str, Any]:
    fields = msgspec.structs.asdict(worker)
    del fields["offers"], fields["problem"], fields["work"], fields["stalls"]
    reasons = {each.name: why_turned_away(worker, each) for each in pipelines}
    return fields | {
        "slowness": {
            it.name: times for it in pipelines if (times := worker.slowness.get(it.queue))
        },
        "serves": [each.name for each in pipelines if worker.serves(each.queue)],
        "turned_away": {name: why for name, why in reasons.items() if why},
    }
