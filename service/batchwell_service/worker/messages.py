"""What a supervisor and its worker processes say to each other."""

import msgspec

from batchwell_service.broker.task import Failure, Manifest, Task


class Served(msgspec.Struct):
    spec: str  # a PipelineSpec as JSON
    index_descriptors: list[int]
    queue: str
    cache_descriptor: int | None
    code_files: dict[str, str]  # the digest of each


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


class Opened(msgspec.Struct, tag=True):
    """The answer to a Setup."""

    refusals: dict[str, Failure]  # by queue


class Job(msgspec.Struct, tag=True):
    """A job that was paused is sent again to go on."""

    task: Task
    attempt: str
    condemned: list[tuple[int, int, str]] = []  # (row, draw, reason)
    probe: tuple[int, int] | None = None  # make only this (row, draw), and store nothing
    cluster_nodes: list[tuple[str, int]] = []  # since those in the URL may have died
    sibling: Sibling | None = None
    has_file: bool = False  # passed with it, which takes the frames in place of Redis


class Paused(msgspec.Struct, tag=True):
    """The process has stopped between two samples, and keeps those that it has made."""

    samples: int  # so far


class Forget(msgspec.Struct, tag=True):
    """Frees a version's queue, or a paused attempt. It gets no answer."""

    names: list[str]


Order = Job | Forget
Reply = Opened | Paused | Manifest | Failure
