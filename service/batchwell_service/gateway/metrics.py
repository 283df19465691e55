"""The gateway's Prometheus metrics, worked out when they are scraped.

Labels hold pipeline names, fixed words and trainers' numbers, never a client's or a file's text.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from batchwell_service.gateway.core import Figures
from batchwell_service.gateway.monitor import STAGES
from batchwell_service.gateway.verdict import BOUNDS

_Series = Iterable[tuple[Sequence[str], float | None]]

_PIPELINE_COUNTERS = {  # name: (the meter's key, meaning)
    "batches": ("batches", "Batches sent to trainers."),
    "samples": ("samples", "Samples sent to trainers."),
    "sent_bytes": ("bytes", "Bytes of batches sent to trainers."),
    "bad_samples": ("bad_samples", "Samples replaced by a stand-in."),
    "made_batches": ("made_batches", "Batches made by workers. A shared batch counts once."),
    "made_samples": ("made_samples", "Samples made by workers. A shared batch counts once."),
    "cache_hits": ("cache_hits", "Images that workers found in their cache."),
    "cache_misses": ("cache_misses", "Images that workers looked for in their cache in vain."),
    "waiting_seconds": ("starving", "Time that streams waited for workers, also to fill buffers."),
    "fetch_seconds": ("fetching", "Time that streams took to fetch frames from the broker."),
    "trainer_seconds": ("reported", "Time that trainers have reported on, waiting included."),
}
_WAIT_CAUSES = ("workers", "delivery", "budget", "fault")
_STARTING: dict[str, Any] = {"pipelines": [], "workers": [], "trainers": [], "streams": []}


def exposition(figures: Figures) -> bytes:
    return generate_latest(_Metrics(figures))


class _Metrics(Collector):
    def __init__(self, figures: Figures) -> None:
        self._status, self._counts, self._usage = figures

    def collect(self) -> Iterator[Metric]:
        status = self._status or _STARTING
        yield from self._processes()
        yield from self._counters()
        yield from _gateway_gauges(status)
        yield from _pipeline_gauges(status["pipelines"])
        yield from _trainer_gauges(status["trainers"])

    def _processes(self) -> Iterator[Metric]:
        for family in ProcessCollector(registry=None).collect():
            if self._usage:
                family.samples = [
                    sample._replace(labels={"process": str(number)}, value=usage[sample.name])
                    for sample in family.samples
                    for number, usage in sorted(self._usage.items())
                ]
            yield family

    def _counters(self) -> Iterator[Metric]:
        pipelines = self._counts.pipelines.items()
        totals = [(name, collections.defaultdict(float, each)) for name, each in pipelines]
        for name, (key, meaning) in _PIPELINE_COUNTERS.items():
            series = (([pipeline], each[key]) for pipeline, each in totals)
            yield self._counter(name, meaning, ["pipeline"], series)
        yield self._counter(
            "stage_seconds",
            "Workers' time by stage. Divide by made_samples for the cost of a sample.",
            ["pipeline", "stage"],
            (([name, stage], each[stage]) for name, each in totals for stage in STAGES),
        )
        yield self._counter(
            "trainer_wait_seconds",
            "Time that training loops were blocked on a batch. Divide by trainer_seconds.",
            ["pipeline", "cause"],
            (
                ([name, cause], each[f"waited_for_{cause}"])
                for name, each in totals
                for cause in _WAIT_CAUSES
            ),
        )
        yield self._counter(
            "retries",
            "Tasks asked for again. A steady rise means a sick part.",
            ["cause"],
            (([cause], count) for cause, count in self._counts.retries.items()),
        )

    def _counter(self, name: str, meaning: str, labels: list[str], series: _Series) -> Metric:
        family = CounterMetricFamily(f"batchwell_{name}", meaning, labels=labels)
        for values, total in series:
            family.add_metric(values, total or 0, self._counts.since)
        return family


def _gateway_gauges(status: dict[str, Any]) -> Iterator[Metric]:
    serving = [worker for worker in status["workers"] if worker["serves"]]
    for name, meaning, value in (
        ("streams", "Open streams.", len(status["streams"])),
        ("backlog_tasks", "Tasks that are queued or being made.", status.get("backlog", 0)),
        ("held_bytes", "Bytes stored or reserved in the broker.", status.get("held_bytes", 0)),
        ("budget_bytes", "The current limit on held bytes.", status.get("budget_bytes", 0)),
        (
            "workers",
            "Worker processes that serve a pipeline here.",
            sum(len(worker["pids"]) for worker in serving),
        ),
        (
            "busy_workers",
            "Those of them that are making a batch, for any gateway.",
            sum(worker["busy"] for worker in serving),
        ),
    ):
        yield _gauge(name, meaning, [], [([], value)])


def _pipeline_gauges(pipelines: list[dict[str, Any]]) -> Iterator[Metric]:
    verdicts = [(each["name"], each["verdict"]) for each in pipelines]
    yield _gauge(
        "bound",
        "1 for what sets the pace of the pipeline's trainers now.",
        ["pipeline", "by"],
        (([name, by], verdict["bound"] == by) for name, verdict in verdicts for by in BOUNDS),
    )
    yield _gauge(
        "missing_workers",
        "Further worker processes that would end the waiting; 1 if the number is unknown.",
        ["pipeline"],
        (
            ([name], verdict["bound"] == "workers" if more is None else more)
            for name, verdict in verdicts
            for more in [verdict["more_workers"]]
        ),
    )


def _trainer_gauges(trainers: list[dict[str, Any]]) -> Iterator[Metric]:
    for name, field, meaning in (
        ("wait_ratio", "wait_share", "The share of the last 10 s that a trainer was blocked."),
        ("samples_per_second", "samples_per_second", "A trainer's rate over the last 10 s."),
        ("rank", "rank", "The rank of the trainer that now has this number."),
    ):
        series = (([each["pipeline"], str(each["number"])], each[field]) for each in trainers)
        yield _gauge(f"trainer_{name}", meaning, ["pipeline", "trainer"], series)


def _gauge(name: str, meaning: str, labels: list[str], series: _Series) -> Metric:
    family = GaugeMetricFamily(f"batchwell_{name}", meaning, labels=labels)
    for values, value in series:
        if value is not None:
            family.add_metric(values, float(value))
    return family
