"""A task and its result: all that passes between a gateway and a worker, beside frames."""

import functools
from typing import Literal

import msgspec
import xxhash


class Task(msgspec.Struct, frozen=True, dict=True):
    """One rank's batch. It names no rank and no trainer, so jobs that want the same share it."""

    queue: str
    overrides: str
    seed: int
    epoch: int
    rows: list[int]
    draws: list[int]
    valid: list[bool]
    group: int = 0  # the shape of the batch, such as its bucket
    batch_size: int = 0  # an epoch's last batch may have fewer rows

    @property
    def job(self) -> tuple[str, str, int, int]:
        """What tells jobs apart, as far as sharing the workers' time goes."""
        return self.queue, self.overrides, self.seed, self.batch_size

    @functools.cached_property
    def encoded(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @functools.cached_property
    def id(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.encoded)

    @property
    def variant(self) -> str:
        """The same for tasks that are made in the same way from the same rows."""
        return xxhash.xxh3_64_hexdigest((self.queue + self.overrides).encode())

    @property
    def tag(self) -> int:
        """Marks the task's frames."""
        return int(self.id[:16], 16)


class Manifest(msgspec.Struct, frozen=True, tag=True):
    """Says that all frames of one attempt are stored."""

    attempt: str
    frames: int
    size: int
    bad_samples: int = 0
    digests: list[tuple[int, str, int, int]] = []  # (row, table, file number, digest)
    seconds: dict[str, float] = {}  # the worker process's time, by stage
    cache_hits: int = 0
    cache_misses: int = 0
    wants_hints: bool = False  # its reads were slow ones, which can start during the batch before


class Failure(msgspec.Struct, frozen=True, tag=True):
    attempt: str
    # "unavailable" and "full" may pass, so the task is tried again. The others end the stream.
    code: Literal["unavailable", "full", "changed", "invalid", "failed"]
    message: str

    @property
    def may_pass(self) -> bool:
        return self.code in ("unavailable", "full")


Result = Manifest | Failure
