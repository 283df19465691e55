"""Lets a worker process watch its reads, without sources knowing of workers."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import xxhash

from batchwell_service.data.stages import timed


@dataclass
class ReadLog:
    # A process that hangs while this is on has met an outage, not a bad sample.
    signal_reading: Callable[[bool], None] = lambda reading: None
    # (table, file number, digest): the gateway checks that a file always has the same content.
    digests: list[tuple[str, int, int]] = field(default_factory=list)


_logs: list[ReadLog] = []


@contextlib.contextmanager
def logging_reads(log: ReadLog) -> Iterator[ReadLog]:
    _logs.append(log)
    try:
        yield log
    finally:
        _logs.pop()


def watched(read: Callable[[], bytes]) -> bytes:
    if not _logs:
        return read()
    log = _logs[-1]
    log.signal_reading(True)
    try:
        with timed("read"):
            return read()
    finally:
        log.signal_reading(False)


def logged_read(table: str, number: int, read: Callable[[], bytes]) -> bytes:
    data = watched(read)
    if _logs:
        _logs[-1].digests.append((table, number, xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF or 1))
    return data
