"""Runs a scan's reads in threads, with a progress bar."""

import collections
import contextlib
import itertools
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

log = logging.getLogger("batchwell")
Job = TypeVar("Job")
Result = TypeVar("Result")
_QUIET_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 10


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


def with_progress(results: Iterable[Result], total: int, title: str) -> Iterator[Result]:
    """A bar on a terminal, else a log line now and then. A quick scan shows neither."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    due = time.monotonic() + (_QUIET_SECONDS if on_terminal else _SECONDS_BETWEEN_LINES)
    with contextlib.ExitStack() as stack:
        show = None
        for done, result in enumerate(results, 1):
            if (now := time.monotonic()) >= due:
                if on_terminal:
                    show = show or stack.enter_context(_bar(title, total))
                    show(done)
                else:
                    log.info("%s: %d of %d", title, done, total)
                due = now + (0.1 if on_terminal else _SECONDS_BETWEEN_LINES)
            yield result


@contextlib.contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(escape(title), total=total)
        yield lambda done: progress.update(task, completed=done)
