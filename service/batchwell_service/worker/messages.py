"""What a supervisor and its worker processes say to each other, in length-prefixed msgpack."""

import struct

import msgspec

from batchwell_service.broker.task import Task

LENGTH = struct.Struct("<I")


class Served(msgspec.Struct):
    spec: str  # a PipelineSpec as JSON
    index_descriptors: list[int]
    queue: str
    cache_descriptor: int | None


class Setup(msgspec.Struct):
    pipelines: list[Served]
    activity_descriptor: int
    hint_descriptor: int
    redis_url: str | None

    @property
    def descriptors(self) -> list[int]:
        """All that a worker process inherits, beside its channel."""
        indexes = [number for each in self.pipelines for number in each.index_descriptors]
        caches = [each.cache_descriptor for each in self.pipelines]
        own = [self.activity_descriptor, self.hint_descriptor]
        return [*own, *indexes, *(number for number in caches if number is not None)]


class Job(msgspec.Struct):
    """Its frames go to the file that is passed with it, or else to Redis."""

    task: Task
    attempt: str
    condemned: list[tuple[int, int, str]] = []  # (row, draw, reason)
    probe: tuple[int, int] | None = None  # make only this (row, draw), and store nothing
    cluster_nodes: list[tuple[str, int]] = []  # since those in the URL may have died


def pack(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
