"""What a supervisor's processes have worked on of late, for the gateways' verdicts."""

import collections
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from batchwell_service.broker.base import Stall, Work
from batchwell_service.broker.task import Task
from batchwell_service.worker.activity import Activity

_WINDOW_SECONDS, _MAX_ENTRIES = 10.0, 512


@dataclass(eq=False)
class Entry:
    pipeline: str
    variant: str
    samples: int
    began: float
    ended: float | None = None
    is_made: bool = False


class Timesheet:
    def __init__(self) -> None:
        self._running: dict[Entry, tuple[Task, Activity]] = {}
        self._ended: collections.deque[Entry] = collections.deque(maxlen=_MAX_ENTRIES)

    @contextlib.contextmanager
    def entry(self, pipeline: str, task: Task, activity: Activity) -> Iterator[Entry]:
        entry = Entry(pipeline, task.variant, max(len(task.rows), 1), time.monotonic())
        self._running[entry] = task, activity
        try:
            yield entry
        finally:
            del self._running[entry]
            entry.ended = time.monotonic()
            self._ended.append(entry)

    def work(self) -> list[Work]:
        now = time.monotonic()
        start = now - _WINDOW_SECONDS
        if len(self._ended) == _MAX_ENTRIES:  # long batches must not count for more of the past
            start = max(start, self._ended[0].ended or now)
        found: dict[str, Work] = {}
        for entry in (*self._ended, *self._running):
            if (end := entry.ended or now) <= start:
                continue
            work = found.setdefault(entry.variant, Work(entry.pipeline, entry.variant))
            took = end - entry.began
            work.seconds += end - max(entry.began, start)
            if entry.is_made:
                work.best = min(work.best or float("inf"), took / entry.samples)
            elif not entry.ended and took > _WINDOW_SECONDS:
                work.at_least = min(work.at_least or float("inf"), took / entry.samples)
        return list(found.values())

    def stalls(self) -> list[Stall]:
        return [
            Stall(task.id, entry.pipeline, entry.variant, *stalled)
            for entry, (task, activity) in self._running.items()
            if (stalled := activity.stalled_read())
        ]
