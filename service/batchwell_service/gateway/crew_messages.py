"""What the gateway processes of one `serve --gateways` and their parent tell each other."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple

import msgspec

from batchwell.wire.messages import Report
from batchwell_service.base.processes import LENGTH

PULSE_SECONDS = 0.25


class Counts(msgspec.Struct):
    """A gateway's counters."""

    since: float
    pipelines: dict[str, dict[str, float]] = {}
    retries: dict[str, float] = {}

    def __add__(self, other: "Counts") -> "Counts":
        pipelines = {
            name: added([self.pipelines.get(name, {}), other.pipelines.get(name, {})])
            for name in self.pipelines | other.pipelines
        }
        return Counts(self.since, pipelines, added([self.retries, other.retries]))


def added(counters: Iterable[dict[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = {}
    for each in counters:
        sums |= {key: sums.get(key, 0) + value for key, value in each.items()}
    return sums


class Order(msgspec.Struct):
    """The first message: the command line, and what this process gets of what that asks for."""

    arguments: list[str]
    processes: int
    workers: int
    budget: int
    address: str
    grpc_port: int
    http_port: int


class Place(NamedTuple):
    order: Order
    channel: socket.socket  # to the parent


class _Message(msgspec.Struct, tag=True):
    pass


class Pulse(_Message):
    has_started: bool
    why_not_ready: str | None
    endless_streams: int
    versions: dict[str, str]  # each pipeline's newest


class Opened(_Message):
    trainer: str


class Relayed(_Message):
    """On its way to the process that has the trainer's stream."""

    report: Report


class Gather(_Message):
    """To the parent, it asks for a Whole. From the parent, it asks for a Part."""


class Part(_Message):
    counts: Counts
    usage: dict[str, float]  # Prometheus's metrics of a process
    view: bytes | None  # see whole_status.py; None while it does not serve


class Whole(_Message):
    counts: Counts  # also of processes that have ended or do not answer
    parts: dict[int, Part]  # by the process's number


class Failed(_Message):
    reason: str


class Readiness(_Message):
    why_not_ready: str | None


class Shed(_Message):
    """End one endless stream, so that its trainer connects again."""


class Stop(_Message):
    """Not SIGTERM, since that may have reached every process already, and a second one hurries."""


ToParent = Pulse | Opened | Relayed | Gather | Part | Failed
FromParent = Relayed | Gather | Whole | Readiness | Shed | Stop


async def messages(reader: asyncio.StreamReader, kinds: Any) -> AsyncIterator[Any]:
    """Until the other side has gone."""
    decoder = msgspec.msgpack.Decoder(kinds)
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
            yield decoder.decode(await reader.readexactly(size))
