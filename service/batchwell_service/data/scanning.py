"""Runs a scan's reads in threads, with a progress bar."""

import collections
import contextlib
import contextvars
import itertools
import logging
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

log = logging.getLogger("batchwell")
Job = TypeVar("Job")
Result = TypeVar("Result")
CONCURRENT_READS, _DISK_THREADS = 64, 16
_TRIAL_JOBS, _SLOW_SECONDS = 15, 400e-6
_QUIET_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 10


class ScanWatch:
    """What a service sees of a scan that runs on another thread, or in a child."""

    def __init__(self) -> None:
        self.progress: str | None = None
        self.is_stopped = self.runs_user_code = False
        self.child: subprocess.Popen[bytes] | None = None
        self.starting = threading.Lock()  # held while a child starts

    def show(self, progress: str) -> None:
        self.progress = progress

    def stop(self) -> None:
        """Only a scan in a child can be stopped."""
        with self.starting:
            self.is_stopped = True
            if self.child:
                self.child.kill()
                with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a disk's driver
                    self.child.wait(0.2)


current_watch: contextvars.ContextVar[ScanWatch] = contextvars.ContextVar("watch")


def in_parallel(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int, chunk: int = 1
) -> Iterator[Result]:
    """The results in order. Only a few chunks of jobs exist at a time."""
    pending: collections.deque[Future[list[Result]]] = collections.deque()
    pool, remaining = ThreadPoolExecutor(threads, "batchwell-scan"), iter(jobs)
    try:
        while some := list(itertools.islice(remaining, chunk)):
            pending.append(pool.submit(lambda jobs: [work(job) for job in jobs], some))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_parallel_if_slow(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """For small reads from a disk. Where it has them cached, threads would only contend."""
    remaining = iter(jobs)
    while trial := list(itertools.islice(remaining, _TRIAL_JOBS)):
        times = []
        for job in trial:
            started = time.perf_counter()
            result = work(job)
            times.append(time.perf_counter() - started)
            yield result
        if statistics.median(times) > _SLOW_SECONDS:
            yield from in_parallel(work, itertools.islice(remaining, 4096), _DISK_THREADS, chunk=16)


def reading_in_parallel(
    work: Callable[[Job], Result], jobs: Iterable[Job], is_remote: bool
) -> Iterator[Result]:
    return (
        in_parallel(work, jobs, CONCURRENT_READS) if is_remote else in_parallel_if_slow(work, jobs)
    )


def with_progress(results: Iterable[Result], total: int | None, title: str) -> Iterator[Result]:
    """A bar on a terminal, else a log line now and then. A quick scan shows neither."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    due = time.monotonic() + (_QUIET_SECONDS if on_terminal else _SECONDS_BETWEEN_LINES)
    watch, watch_due = current_watch.get(None), 0.0
    with contextlib.ExitStack() as stack:
        show = None
        for done, result in enumerate(results, 1):
            if (now := time.monotonic()) >= watch_due and watch:
                watch.show(f"{title}: {done:,}" + (f" of {total:,}" if total else ""))
                watch_due = now + _QUIET_SECONDS
            if now >= due:
                if on_terminal:
                    show = show or stack.enter_context(_bar(title, total))
                    show(done)
                else:
                    log.info("%s: %d of %s", title, done, total or "?")
                due = now + (0.1 if on_terminal else _SECONDS_BETWEEN_LINES)
            yield result


@contextlib.contextmanager
def _bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(escape(title), total=total)
        yield lambda done: progress.update(task, completed=done)
