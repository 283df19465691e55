"""Where a worker process spends its time, for the gateway's metrics."""

import collections
import time

_seconds: dict[str, float] = collections.defaultdict(float)


class timed:
    """Adds the wall time of a `with` block to a stage. Blocks must not nest."""

    def __init__(self, stage: str) -> None:
        self._stage = stage

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        _seconds[self._stage] += time.perf_counter() - self._started


class BatchClock:
    def __init__(self) -> None:
        _seconds.clear()
        self._started = time.perf_counter()

    def seconds(self) -> dict[str, float]:
        """By stage: read, decode, encode, store, and transform, which is all the rest."""
        rest = time.perf_counter() - self._started - sum(_seconds.values())
        return {**_seconds, "transform": max(rest, 0.0)}
