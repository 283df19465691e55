"""What a supervisor and its worker processes say to each other."""

import msgspec

from batchwell_service.broker.task import Task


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


class Sibling(msgspec.Struct):
    """The task's pipeline under a trainer's arguments. Its indexes are passed with the job."""

    spec: str
    content: str
    index_count: int


class Job(msgspec.Struct):
    """Its frames go to the file that is passed with it, or else to Redis."""

    task: Task
    attempt: str
    condemned: list[tuple[int, int, str]] = []  # (row, draw, reason)
    probe: tuple[int, int] | None = None  # make only this (row, draw), and store nothing
    cluster_nodes: list[tuple[str, int]] = []  # since those in the URL may have died
    sibling: Sibling | None = None
