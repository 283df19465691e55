"""Spreads a large scan's work over all cores, in processes that last as long as it does."""

import contextlib
import itertools
import json
import logging
import queue
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from batchwell.wire.errors import error_from_code
from batchwell_service.base.machine import usable_cores, usable_memory
from batchwell_service.base.options import Url
from batchwell_service.base.processes import pack, receive, start_child
from batchwell_service.data.journal import Journal
from batchwell_service.data.scanning import in_parallel, reading_in_parallel
from batchwell_service.data.storage import Store

log = logging.getLogger("batchwell")

Job = tuple[Any, ...]  # its key in the journal, and then JSON values
_FILES_FOR_A_PROCESS = 25_000  # fewer are read in less time than it takes to start
_BYTES_FOR_A_PROCESS = 1 << 30  # of the machine's memory, of which it takes a tenth
_FILES_AT_ONCE = 1024
_MOST_FOR_A_SERVER = 8  # processes, each of which has many requests under way


class Work(NamedTuple):
    """`function(store, *settings, *job[1:])` gives a job's result. It lies in a module's top."""

    function: Callable[..., bytes]
    store: Store
    settings: tuple[Any, ...] = ()  # JSON values
    journal: Journal | None = None

    def do(self, job: Job) -> bytes:
        def anew() -> bytes:
            return self.function(self.store, *self.settings, *job[1:])

        return self.journal.recall(job[0], anew) if self.journal else anew()


class Reply(msgspec.Struct):
    results: list[bytes] | None = None
    warning: str = ""
    error: tuple[str, int | None, str] | None = None  # its code, its errno and its message


def for_each_file(work: Work, jobs: Iterable[Job], count: int) -> Iterator[bytes]:
    """The results of many small jobs, in order."""
    if (processes := min(_process_count(work.store), count // _FILES_FOR_A_PROCESS)) <= 1:
        return reading_in_parallel(work.do, jobs, work.store.is_remote)
    return _in_processes(work, jobs, processes, 1, _FILES_AT_ONCE)


def for_each_shard(work: Work, jobs: list[Job], threads: int, is_large: bool) -> Iterator[bytes]:
    """The results of a few long jobs, in order, with at least `threads` under way."""
    if not is_large or (processes := min(_process_count(work.store), len(jobs))) <= 1:
        return in_parallel(work.do, jobs, threads)
    return _in_processes(work, jobs, processes, -(-threads // processes), 1)


def _process_count(store: Store) -> int:
    count = min(usable_cores(), usable_memory() // _BYTES_FOR_A_PROCESS)
    return min(count, _MOST_FOR_A_SERVER) if store.is_remote else count


def _in_processes(
    work: Work, jobs: Iterable[Job], processes: int, threads_each: int, at_once: int
) -> Iterator[bytes]:
    idle, remaining, journal = queue.SimpleQueue[socket.socket](), iter(jobs), work.journal
    root = work.store.root
    place = [isinstance(root, Url), root.root if isinstance(root, Url) else str(root)]
    setup = [work.function.__module__, work.function.__name__, *place, work.settings]

    def do(some: list[Job]) -> list[bytes]:
        known = [journal.find(job[0]) if journal else None for job in some]
        new = [job for job, result in zip(some, known, strict=True) if result is None]
        channel = idle.get()
        try:
            results = _ask(channel, new)
        finally:
            idle.put(channel)
        if journal:
            journal.note(zip((job[0] for job in new), results, strict=True))
        fresh = iter(results)
        return [next(fresh) if result is None else result for result in known]

    with contextlib.ExitStack() as stack:
        lanes = [_start(stack, setup, threads_each) for _ in range(processes)]
        for channel in itertools.chain.from_iterable(zip(*lanes, strict=True)):
            idle.put(channel)
        chunks = iter(lambda: list(itertools.islice(remaining, at_once)), [])
        # A further thread for each has its next chunk at hand.
        for results in in_parallel(do, chunks, processes * (threads_each + 1)):
            yield from results


def _start(stack: contextlib.ExitStack, setup: list[Any], threads: int) -> list[socket.socket]:
    """A process, and a channel to each of its threads."""
    ours, theirs = zip(*(socket.socketpair() for _ in range(threads)), strict=True)
    for end in (*ours, *theirs):
        stack.enter_context(end).setblocking(True)
    process, channel = start_child(f"{__name__}.process", [end.fileno() for end in theirs])
    stack.callback(process.wait)
    stack.callback(process.kill)
    stack.enter_context(channel).sendall(pack(json.dumps(setup)))
    for end in theirs:
        end.close()
    return list(ours)


def _ask(channel: socket.socket, jobs: list[Job]) -> list[bytes]:
    """In JSON, which carries names that are not UTF-8."""
    try:
        channel.sendall(pack(json.dumps(jobs)))
        while (reply := receive(channel, Reply)[0]).warning:
            log.warning("%s", reply.warning)
    except ConnectionError:
        raise OSError("a process of the scan has ended, perhaps for lack of memory") from None
    if reply.error:
        code, number, message = reply.error
        failure = error_from_code(code, message) if code else OSError(message)
        if isinstance(failure, OSError):
            failure.errno = number
        raise failure
    results: list[bytes] = reply.results
    return results
