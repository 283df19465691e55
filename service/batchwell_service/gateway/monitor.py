"""Keeps the figures behind /metrics, the status and the verdict."""

import collections
import heapq
import itertools
import time
from collections.abc import Iterable, Sequence

from batchwell.wire.errors import InvalidInput
from batchwell.wire.messages import Report, Request
from batchwell_service.broker.base import WorkerInfo
from batchwell_service.broker.paces import is_slow
from batchwell_service.broker.task import Manifest
from batchwell_service.gateway.meter import Meter
from batchwell_service.gateway.trainers import Trainer

TICK_SECONDS = 0.5
STAGES = ("read", "decode", "transform", "encode", "store")
_RETRY_CAUSES = ("lost_worker", "late", "lost_frame", "unavailable", "full")
_AWAY_SECONDS, _MAX_WITHOUT_STREAMS = 300.0, 256
_MOST_A_TICK = 100  # trainers; more take turns
MAX_ID_CHARACTERS = 64
_MAX_REPORTED = 1e12
_LEAST_REPORTED_SECONDS = 0.001  # rates are divided by it

_Key = tuple[object, ...]


class Monitor:
    def __init__(self) -> None:
        self.pipelines: dict[str, Meter] = collections.defaultdict(Meter)
        self.retries = dict.fromkeys(_RETRY_CAUSES, 0)
        self.gateway = Meter()
        self.trainers: dict[_Key, Trainer] = {}
        self._away: dict[_Key, Trainer] = {}  # not listed, but they may be back
        self._free_numbers: list[int] = []  # used again, so that they can be a metric's label
        self._count_at, self._ticks = _MAX_WITHOUT_STREAMS, 0
        self._serving_since = float("inf")
        self._queues: dict[str, set[str]] = {}

    def start(self) -> None:
        """Call it on the gateway's thread."""
        self.gateway.totals["cpu"] = time.thread_time()
        self.gateway.restart_window()

    def watch(self, queues: dict[str, set[str]]) -> None:
        """Takes each pipeline's name, and the queues of its versions."""
        self._queues = queues
        for name in queues.keys() - self.pipelines.keys():
            self.pipelines[name] = Meter()

    def stream_opened(self, request: Request) -> Trainer:
        key = _identity(request)
        if not (trainer := self._find(key)):
            others = self.trainers.values()
            is_alone = not any(o.streams and o.request.pipeline == request.pipeline for o in others)
            trainer = self._list(key, Trainer(request, self.pipelines[request.pipeline], is_alone))
        trainer.stream_opened(request)
        return trainer

    def receive(self, report: Report) -> None:
        """A report from a trainer that has had no stream here is dropped."""
        check_report(report)
        trainer = self._find((report.pipeline, report.trainer[:MAX_ID_CHARACTERS]))
        if trainer and report.seconds >= _LEAST_REPORTED_SECONDS:
            trainer.count_report(report, uptime=time.monotonic() - self._serving_since)

    def count_made(self, pipeline: str, samples: int, manifest: Manifest) -> None:
        totals = self.pipelines[pipeline].totals
        totals["made_batches"] += 1
        totals["made_samples"] += samples
        totals["cache_hits"] += manifest.cache_hits
        totals["cache_misses"] += manifest.cache_misses
        for stage, seconds in manifest.seconds.items():
            totals[stage] += seconds
            totals["working"] += seconds

    def tick(self, workers: Sequence[WorkerInfo]) -> None:
        self._serving_since = min(self._serving_since, time.monotonic() - TICK_SECONDS)
        self._ticks, turns = self._ticks + 1, len(self.trainers) // _MOST_A_TICK + 1
        due = list(itertools.islice(self.trainers.items(), self._ticks % turns, None, turns))
        self._unlist(key for key, trainer in due if trainer.has_left)
        self.gateway.totals["cpu"] = time.thread_time()
        self.gateway.tick()
        for name, meter in self.pipelines.items():
            queues = self._queues.get(name, ())
            # Workers' own word, since they may be busy for other pipelines and gateways.
            for worker in workers:
                if any(worker.serves(it) and not is_slow(worker, it) for it in queues):
                    meter.totals["seen_busy"] += worker.busy
                    meter.totals["seen_processes"] += len(worker.pids)
            meter.tick()
        for _, trainer in due:
            trainer.tick()

    def _find(self, key: _Key) -> Trainer | None:
        return self._list(key, self._away.pop(key)) if key in self._away else self.trainers.get(key)

    def _list(self, key: _Key, trainer: Trainer) -> Trainer:
        if len(self.trainers) >= self._count_at:
            idle = [key for key, each in self.trainers.items() if not each.streams]
            if len(idle) >= _MAX_WITHOUT_STREAMS:
                self._unlist(idle)
                idle = []
            self._count_at = len(self.trainers) + _MAX_WITHOUT_STREAMS - len(idle)
        free = self._free_numbers
        trainer.number = heapq.heappop(free) if free else len(self.trainers)
        self.trainers[key] = trainer
        return trainer

    def _unlist(self, keys: Iterable[_Key]) -> None:
        for key in keys:
            heapq.heappush(self._free_numbers, (trainer := self.trainers.pop(key)).number)
            self._count_at = min(self._count_at, len(self.trainers) + _MAX_WITHOUT_STREAMS)
            if trainer.request.trainer:
                self._away[key] = trainer
        newest = list(self._away.items())[-_MAX_WITHOUT_STREAMS:]
        self._away = {key: each for key, each in newest if each.absent_seconds < _AWAY_SECONDS}


def check_report(report: Report) -> None:
    for name in ("seconds", "wait_seconds", "receive_seconds", "batches", "samples"):
        if not 0 <= getattr(report, name) <= _MAX_REPORTED:
            raise InvalidInput(f"a report's {name} must be from 0 to {_MAX_REPORTED:g}")


def _identity(request: Request) -> _Key:
    if request.trainer:
        return (request.pipeline, request.trainer[:MAX_ID_CHARACTERS])
    job = (request.seed, request.shuffle, request.batch_size, request.world_size)
    return (request.pipeline, *job, request.rank, request.output_fingerprint)
