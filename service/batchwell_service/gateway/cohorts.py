"""Notices a job whose ranks have begun on different versions, as on either side of a reload.

Ranks have no name for their job, so those that ask for the same count as one. A version that has
seen every rank equally often has whole jobs. If the ranks that are left over on several versions
make up one job between them, it is mixed.
"""

import collections
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from batchwell.wire.errors import Changed
from batchwell.wire.messages import Request
from batchwell_service.base.hashing import fingerprint
from batchwell_service.broker.notices import Start
from batchwell_service.gateway.monitor import MAX_ID_CHARACTERS

_REMEMBERED_SECONDS = 30 * 60.0
_MOST_JOBS = _MOST_REFUSED = 4096

Starts = dict[str, Start]  # by trainer, so that one who tries several gateways counts once


@dataclass
class _Job:
    pipeline: str
    world_size: int
    starts: Starts = field(default_factory=dict)


class Cohorts:
    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._elsewhere: dict[str, Starts] = {}  # by job
        self._refused: dict[str, str] = {}  # by trainer

    def admit(self, request: Request, version: str) -> None:
        is_new = request.is_first and not self.is_refused(request)
        if is_new and request.trainer and request.world_size > 1:
            self._note(request, version)
        if reason := self._refused.get(_id(request)):
            raise Changed(reason)

    def is_refused(self, request: Request) -> bool:
        return _id(request) in self._refused

    def starts(self, pipelines: Iterable[str]) -> dict[str, Starts]:
        """For the other gateways."""
        names, now = set(pipelines), time.monotonic()
        return {
            key: {trainer: replace(it, time=it.time - now) for trainer, it in starts.items()}
            for key, job in self._jobs.items()
            if job.pipeline in names and (starts := _recent(job.starts))
        }

    def hear(self, gateways: Iterable[Mapping[str, Starts]]) -> None:
        """Takes all that the other gateways know."""
        now, self._elsewhere = time.monotonic(), {}
        for key, starts in (each for jobs in gateways for each in jobs.items()):
            for trainer, start in starts.items():
                self._elsewhere.setdefault(key, {})[trainer] = replace(start, time=now + start.time)
                if start.refusal:
                    self._refuse(trainer, start.refusal)
        for key in self._elsewhere.keys() & self._jobs.keys():
            self._judge(key)

    def _note(self, request: Request, version: str) -> None:
        order = (request.seed, request.shuffle, request.batch_size, request.world_size)
        asked = (request.split, request.options, request.epoch, request.position)
        key = fingerprint(request.pipeline, order, asked)
        job = self._jobs.pop(key, None) or _Job(request.pipeline, request.world_size)
        while oldest := next(iter(self._jobs), None):
            if len(self._jobs) < _MOST_JOBS and _recent(self._jobs[oldest].starts):
                break
            del self._jobs[oldest]
        self._jobs[key] = job
        job.starts[_id(request)] = Start(version, request.rank, time.monotonic())
        self._judge(key)

    def _judge(self, key: str) -> None:
        job = self._jobs[key]
        job.starts = _recent(job.starts)
        known = self._elsewhere.get(key, {}) | job.starts
        starts = {trainer: it for trainer, it in known.items() if trainer not in self._refused}
        if not (left := _mixed_ranks(starts.values(), job.world_size)):
            return
        places = " and ".join(f"rank {min(left[it])} on version {it}" for it in sorted(left))
        reason = (
            f"the ranks of this job have begun on different versions of {job.pipeline!r}, as when "
            f"it is reloaded while they start: {places}; start the job again"
        )
        in_order = sorted(starts.items(), key=lambda each: each[1].time)
        latest = {(it.version, it.rank): trainer for trainer, it in in_order}
        for (version, rank), trainer in latest.items():
            if rank in left.get(version, ()):
                job.starts[trainer] = replace(starts[trainer], refusal=reason)
                self._refuse(trainer, reason)

    def _refuse(self, trainer: str, reason: str) -> None:
        self._refused[trainer] = reason
        if len(self._refused) > _MOST_REFUSED:
            del self._refused[next(iter(self._refused))]


def _id(request: Request) -> str:
    return request.trainer[:MAX_ID_CHARACTERS]


def _recent(starts: Starts) -> Starts:
    since = time.monotonic() - _REMEMBERED_SECONDS
    return {trainer: start for trainer, start in starts.items() if start.time > since}


def _mixed_ranks(starts: Iterable[Start], world_size: int) -> dict[str, set[int]]:
    """By version; empty unless the ranks that are left over make up one job."""
    counts: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for start in starts:
        counts[start.version][start.rank] += 1
    left = {}
    for version, seen in counts.items():
        whole = min(seen.values()) if len(seen) == world_size else 0
        if ranks := {rank for rank, count in seen.items() if count > whole}:
            left[version] = ranks
    together = [rank for ranks in left.values() for rank in ranks]
    return left if len(together) == len(set(together)) == world_size else {}
