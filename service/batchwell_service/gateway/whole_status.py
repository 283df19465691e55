"""Joins the statuses of several gateway processes, and judges their trainers together."""

import collections
import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

from batchwell_service.gateway import status, verdict
from batchwell_service.gateway.crew_messages import Counts, added
from batchwell_service.gateway.meter import Period
from batchwell_service.gateway.monitor import Monitor
from batchwell_service.gateway.tickets import Tickets

Fields = dict[str, Any]

_ADDED = ("held_bytes", "budget_bytes", "backlog")


def view_of(
    own: Fields, standings: Sequence[status.Standing], tickets: Tickets, monitor: Monitor
) -> bytes:
    """A process's status, with the measurements that its verdicts rest on."""
    trainers = {trainer.number: trainer for trainer in monitor.trainers.values()}
    for pipeline, standing in zip(own["pipelines"], standings, strict=True):
        pipeline["supply"] = _plain(status.supply_of(standing, tickets, monitor))
    for listed in own["trainers"]:
        trainer = trainers[listed["number"]]
        listed |= {"demand": _plain(trainer.demand()), "absent": trainer.absent_seconds}
    # Unlike msgspec, json bears file names that are not UTF-8.
    return json.dumps(own | {"pid": os.getpid()}).encode()


def joined(views: dict[int, bytes], processes: int, counts: Counts) -> Fields:
    parts = {number: json.loads(view) for number, view in sorted(views.items())}
    sightings = collections.defaultdict(list)
    for number, part in parts.items():
        for trainer in part["trainers"]:
            trainer["number"] = trainer["number"] * processes + number
            sightings[trainer["pipeline"], trainer["id"] or trainer["number"]].append(trainer)
    readers = collections.defaultdict(list)
    numbers: dict[int, int] = {}
    for (name, _), seen in sightings.items():
        trainer, demand = _trainer(seen)
        readers[name].append((trainer, demand))
        numbers |= dict.fromkeys((each["number"] for each in seen), trainer["number"])
    listings = collections.defaultdict(list)
    for pipeline in (each for part in parts.values() for each in part["pipelines"]):
        listings[pipeline["name"]].append(pipeline)
    pipelines, trainers = [], []
    for name, listed in listings.items():
        supply = _supply([each.pop("supply") for each in listed])
        worst = max(listed, key=lambda it: [bool(it[key]) for key in ("error", "scanning", "note")])
        bad = {"bad_samples": int(counts.pipelines.get(name, {}).get("bad_samples", 0))}
        pipelines.append(worst | status.pace(supply, [it for _, it in readers[name]]) | bad)
        own = (trainer | status.faring(supply, demand) for trainer, demand in readers[name])
        trainers += sorted(own, key=lambda trainer: trainer["number"])
    summaries = [
        {"number": number, "pid": part.pop("pid"), "streams": len(part["streams"])}
        for number, part in parts.items()
    ]
    first: Fields = max(parts.values(), key=lambda part: bool(part["broker"]["problem"]))
    return first | {
        **added({key: part[key] for key in _ADDED} for part in parts.values()),
        "verdict": status.most_pressing(pipelines),
        "retries": {cause: int(count) for cause, count in counts.retries.items()},
        "pipelines": pipelines,
        "trainers": trainers,
        "streams": [
            stream | {"trainer": numbers.get(stream["trainer"] * processes + number)}
            for number, part in parts.items()
            for stream in part["streams"]
        ],
        "gateways": summaries,
    }


def _trainer(seen: list[Fields]) -> tuple[Fields, verdict.Demand]:
    """Each call of a trainer may reach another process. The last of them knows where it is."""
    seen.sort(key=lambda each: each["absent"])
    demands = [each["demand"] for each in seen]
    hold_up = demands[0]["hold_up"]
    together = {
        "recent": _period([each["recent"] for each in demands]),
        "has_begun": any(each["has_begun"] for each in demands),
        "hold_up": hold_up and verdict.Verdict(**hold_up),
    }
    trainer = {key: value for key, value in seen[0].items() if key not in ("demand", "absent")}
    trainer["name"] = max(each["name"] for each in seen)
    trainer["number"] = min(each["number"] for each in seen)
    return trainer, verdict.Demand(**demands[0] | together)


def _supply(supplies: list[Fields]) -> verdict.Supply:
    together = {
        "recent": _period([each["recent"] for each in supplies]),
        "work": _period([each["work"] for each in supplies]),
        "gateway_cpu": max(each["gateway_cpu"] for each in supplies),
    }
    return verdict.Supply(**max(supplies, key=lambda each: bool(each["outage"])) | together)


def _period(periods: list[tuple[float, dict[str, float]]]) -> Period:
    """Their rates add up, though their lengths differ."""
    longest = max(seconds for seconds, _ in periods)
    stretched = (
        {key: rise * longest / seconds for key, rise in rises.items()} for seconds, rises in periods
    )
    return Period(longest, added(stretched))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: _plain(field) for name, field in vars(value).items()}
    return (value.seconds, value) if isinstance(value, Period) else value
