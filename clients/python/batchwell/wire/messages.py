"""The request, its description and the step header, as both sides and all transports see them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchwell.wire.batch import CODECS

PROTOCOL = 1
MAX_REQUEST_BYTES = 32 << 20
FRAMES_MEDIA_TYPE = "application/vnd.batchwell.frames"
COLUMN_MEDIA_TYPE = "application/msgpack"
REPORT_SECONDS = 2.0


@dataclass(frozen=True)
class Request:
    pipeline: str
    batch_size: int
    shuffle: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    subset_first: int = 0
    subset_rows: Sequence[int] = ()
    options: dict[str, Any] = field(default_factory=dict)
    epoch: int = 0
    position: int = 0
    output_fingerprint: str = ""
    limit: int = 0
    protocol: int = PROTOCOL
    codecs: tuple[str, ...] = CODECS
    trainer: str = ""
    split: str = ""
    column: str = ""
    version: str = ""
    is_first: bool = False
    bears_quiet: bool = False  # see StepHeader.quiet


@dataclass(frozen=True)
class Report:
    """How a trainer has spent the time since its last report."""

    trainer: str
    pipeline: str
    name: str = ""
    seconds: float = 0.0
    wait_seconds: float = 0.0
    receive_seconds: float = 0.0
    batches: int = 0
    samples: int = 0


@dataclass(frozen=True)
class Description:
    plan_fingerprint: str
    output_fingerprint: str
    rows: int
    steps: int
    grouped: bool
    meta: dict[str, Any]
    checksums: dict[str, str] = field(default_factory=dict)
    samples: int = 0
    version: str = ""
    newest_version: str = ""


class StepHeader(NamedTuple):
    """Says where a batch belongs. Its frames don't, since jobs share them."""

    epoch: int
    step: int
    start: int  # the position before this step
    end: int  # the position after it
    last: bool
    tag: int
    frames: int
    quiet: int = 0  # the seconds that a crowded gateway wants between signs of life, both ways

    @property
    def following(self) -> tuple[int, int]:
        return (self.epoch + 1, 0) if self.last else (self.epoch, self.end)
