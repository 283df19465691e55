"""Says when a task has taken so long that a second worker should make it too."""

import collections
import statistics

from batchwell_service.broker.task import Task

_TIMES_THE_USUAL, _SECONDS_IF_UNKNOWN = 3.0, 2.0
_REMEMBERED_BATCHES, _MOST_KINDS = 15, 1024
_AFFORDED_SHARE = 0.01  # of all work, for second copies that turn out to be no quicker
_MOST_SAVED_BATCHES = 4


class _Kind:
    def __init__(self) -> None:
        self.seconds = collections.deque[float](maxlen=_REMEMBERED_BATCHES)
        self.afforded_seconds = 0.0


class Lateness:
    def __init__(self) -> None:
        self._kinds: dict[object, _Kind] = {}

    def is_late(self, task: Task, running_seconds: float) -> bool:
        if not (kind := self._kinds.get(_key(task))):
            return running_seconds > _SECONDS_IF_UNKNOWN
        # A debt puts second attempts off by as much. That bounds it, and yet they never cease.
        usual, debt = statistics.median_low(kind.seconds), max(-kind.afforded_seconds, 0)
        return running_seconds > _TIMES_THE_USUAL * usual + debt

    def count(self, task: Task, seconds: float, doubled_seconds: float) -> None:
        """Takes what the finished attempt cost, and how long ago a second one was asked for."""
        kind = self._kinds.pop(_key(task), None) or _Kind()
        self._kinds[_key(task)] = kind
        if len(self._kinds) > _MOST_KINDS:
            del self._kinds[next(iter(self._kinds))]
        kind.seconds.append(seconds)
        is_in_vain = seconds > doubled_seconds  # the attempt that began first has won
        afforded = kind.afforded_seconds + _AFFORDED_SHARE * seconds - is_in_vain * doubled_seconds
        kind.afforded_seconds = min(afforded, _MOST_SAVED_BATCHES * seconds)


def _key(task: Task) -> object:
    return task.queue, task.overrides, task.batch_size
