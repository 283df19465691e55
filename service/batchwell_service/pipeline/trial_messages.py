"""What a trial's process is told, and what it reports."""

from typing import Literal

import msgspec


class Order(msgspec.Struct):
    spec: str  # a PipelineSpec as JSON
    index_descriptors: list[int]
    cache_dir: str
    fatal_items: list[int] = []
    skips_all: bool = False
    job: Literal["try", "scan", "check"] = "try"


class At(msgspec.Struct, tag=True):
    item: int | None  # None between samples, where no time limit holds


class Note(msgspec.Struct, tag=True):
    logger: str
    level: int
    text: str


class Progress(msgspec.Struct, tag=True):
    text: str


class Loaded(msgspec.Struct, tag=True):
    """The user's modules have been imported, and the scan begins."""


class Failed(msgspec.Struct, tag=True):
    code: str
    message: str


class Done(msgspec.Struct, tag=True):
    index_paths: list[bytes] = []
    findings: str = ""  # as JSON
    code_files: dict[str, str] = {}


Report = At | Note | Progress | Loaded | Failed | Done
