"""Keeps a pipeline open under the sets of arguments that trainers have asked for.

Each set takes a trial, which may be slow, and so runs on a thread of its own.
"""

import json
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from batchwell.wire.errors import Error, Unavailable

T = TypeVar("T")

MOST_SIBLINGS = 8
_TRIALS_AT_ONCE = 2
_SECONDS_OF_A_FAILURE = 10.0  # for which it is remembered, so that all ranks hear of one trial


class Siblings(Generic[T]):
    def __init__(self, open_with: Callable[[Mapping[str, Any]], T]) -> None:
        self._open_with = open_with
        self._lock, self._turn = threading.Lock(), threading.Semaphore(_TRIALS_AT_ONCE)
        self._kept: dict[str, Future[T]] = {}  # the last used comes last
        self._failed: dict[str, tuple[float, Future[T]]] = {}

    def opening(self, arguments: Mapping[str, Any]) -> Future[T]:
        key = json.dumps(arguments, sort_keys=True)
        with self._lock:
            now = time.monotonic()
            self._failed = {each: it for each, it in self._failed.items() if it[0] > now}
            if key in self._failed:
                return self._failed[key][1]
            future = self._kept.pop(key, None) or self._begin(key)
            self._kept[key] = future
            return future

    def renew(self, is_same: Callable[[T, T], bool]) -> None:
        """Opens each again, since its data may have changed. Meanwhile the old one serves."""
        with self._lock:
            ready = {key: each for key, each in self._kept.items() if each.done()}
        for key, old in ready.items():
            new: Future[T] | None = None  # whoever asks next then hears why it fails
            try:
                opened = self._open_with(json.loads(key))
            except Unavailable:
                raise
            except Error:
                pass
            else:
                if is_same(old.result(), opened):
                    continue
                (new := Future[T]()).set_result(opened)
            with self._lock:
                if self._kept.get(key) is old:
                    del self._kept[key]
                    self._kept |= {key: new} if new else {}

    def _begin(self, key: str) -> Future[T]:
        if sum(not each.done() for each in self._kept.values()) >= MOST_SIBLINGS:
            raise Unavailable(f"datasets for {MOST_SIBLINGS} other sets of options are being made")
        future = Future[T]()
        future.set_running_or_notify_cancel()  # so that no one who waits for it can cancel it
        threading.Thread(target=self._open, args=(key, future), daemon=True).start()
        return future

    def _open(self, key: str, future: Future[T]) -> None:
        try:
            with self._turn:
                opened = self._open_with(json.loads(key))
        except Exception as error:
            with self._lock:
                self._failed[key] = time.monotonic() + _SECONDS_OF_A_FAILURE, self._kept.pop(key)
            future.set_exception(error)
            return
        with self._lock:
            ready = [each for each, it in self._kept.items() if it.done()]
            for oldest in ready[: 1 - MOST_SIBLINGS]:
                del self._kept[oldest]
        future.set_result(opened)
