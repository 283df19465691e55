"""What a trial's process is told, and what it reports."""

import msgspec


class Order(msgspec.Struct):
    spec: str  # a PipelineSpec as JSON
    index_descriptors: list[int]
    cache_dir: str
    fatal_items: list[int]
    skips_all: bool


class At(msgspec.Struct, tag=True):
    item: int | None  # None between samples, where no time limit holds


class Note(msgspec.Struct, tag=True):
    logger: str
    level: int
    text: str


class Failed(msgspec.Struct, tag=True):
    code: str
    message: str


class Done(msgspec.Struct, tag=True):
    index_paths: list[bytes]
    findings: str  # as JSON


Report = At | Note | Failed | Done
