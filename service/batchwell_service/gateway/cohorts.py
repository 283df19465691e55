"""Notices a job whose ranks have begun on different versions, as on either side of a reload.

Ranks have no name for their job, so those that ask for the same count as one. A version that has
seen every rank equally often has whole jobs. If the ranks that are left over on several versions
make up one job between them, it is mixed.
"""

import collections
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from batchwell.wire.errors import Changed
from batchwell.wire.messages import Request
from batchwell_service.base.hashing import fingerprint
from batchwell_service.broker.notices import Starts

_REMEMBERED_SECONDS = 30 * 60.0
_TOLD_SECONDS = 30.0  # for which a refusal is passed on to the other gateways
_MOST_JOBS = _MOST_REFUSED = 4096


@dataclass
class _Job:
    pipeline: str
    world_size: int
    last_start: float = 0.0
    trainers: dict[str, tuple[str, int]] = field(default_factory=dict)  # its version and rank


class Cohorts:
    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._elsewhere: dict[str, list[Starts]] = {}  # by job
        self._refused: dict[str, str] = {}  # by trainer
        self._lately_refused: collections.deque[tuple[float, str, list[str]]] = collections.deque(
            maxlen=64
        )

    def admit(self, request: Request, version: str) -> None:
        if request.is_first and request.trainer and request.world_size > 1:
            self._note(request, version)
        if reason := self._refused.get(request.trainer):
            raise Changed(reason)

    def is_refused(self, request: Request) -> bool:
        return request.trainer in self._refused

    def starts(self, pipelines: Iterable[str]) -> list[Starts]:
        """For the other gateways."""
        names = set(pipelines)
        jobs = (key for key, job in self._jobs.items() if job.pipeline in names)
        return [starts for key in jobs for starts in self._starts_of(key)]

    def refusals(self) -> dict[str, list[str]]:
        """For the other gateways, since a trainer's next stream may go to any of them."""
        since = time.monotonic() - _TOLD_SECONDS
        trainers: dict[str, list[str]] = collections.defaultdict(list)
        for when, reason, refused in self._lately_refused:
            if when > since:
                trainers[reason] += refused
        return trainers

    def refuse(self, trainers: Iterable[str], reason: str) -> None:
        self._refused |= dict.fromkeys(trainers, reason)
        self._refused = dict(list(self._refused.items())[-_MOST_REFUSED:])

    def hear(self, starts: Sequence[Starts]) -> None:
        """Takes all that the other gateways know."""
        since, self._elsewhere = time.monotonic() - _REMEMBERED_SECONDS, {}
        self._jobs = {key: job for key, job in self._jobs.items() if job.last_start > since}
        for each in starts:
            self._elsewhere.setdefault(each.job, []).append(each)
        for key in self._elsewhere.keys() & self._jobs.keys():
            self._judge(key)

    def _note(self, request: Request, version: str) -> None:
        order = (request.seed, request.shuffle, request.batch_size, request.world_size)
        asked = (request.split, request.options, request.epoch, request.position)
        key = fingerprint(request.pipeline, order, asked)
        job = self._jobs.pop(key, None) or _Job(request.pipeline, request.world_size)
        if len(self._jobs) >= _MOST_JOBS:
            del self._jobs[next(iter(self._jobs))]
        self._jobs[key], job.last_start = job, time.monotonic()
        if request.trainer not in self._refused:
            job.trainers[request.trainer] = version, request.rank
        self._judge(key)

    def _starts_of(self, key: str) -> list[Starts]:
        ranks = collections.defaultdict(list)
        for version, rank in self._jobs[key].trainers.values():
            ranks[version].append(rank)
        return [Starts(key, version, each) for version, each in ranks.items()]

    def _judge(self, key: str) -> None:
        job = self._jobs[key]
        counts: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        for starts in (*self._starts_of(key), *self._elsewhere.get(key, ())):
            counts[starts.version].update(starts.ranks)
        left = {}
        for version, seen in counts.items() if len(counts) > 1 else ():
            whole = min(seen.values()) if len(seen) == job.world_size else 0
            if ranks := {rank for rank, count in seen.items() if count > whole}:
                left[version] = ranks
        together = [rank for ranks in left.values() for rank in ranks]
        if not len(together) == len(set(together)) == job.world_size:
            return
        places = " and ".join(f"rank {min(left[it])} on version {it}" for it in sorted(left))
        reason = (
            f"the ranks of this job have begun on different versions of {job.pipeline!r}, as when "
            f"it is reloaded while they start: {places}; start the job again"
        )
        latest = {place: trainer for trainer, place in job.trainers.items()}
        mixed = [it for (version, rank), it in latest.items() if rank in left.get(version, ())]
        for trainer in mixed:
            del job.trainers[trainer]
        if mixed:
            self.refuse(mixed, reason)
            self._lately_refused.append((time.monotonic(), reason, mixed))
