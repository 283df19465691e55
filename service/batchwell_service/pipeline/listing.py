"""One name in the pipelines file, and its versions that are open."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Literal

from batchwell.wire.errors import Error
from batchwell_service.data.scanning import ScanWatch
from batchwell_service.pipeline.config import PipelineSpec
from batchwell_service.pipeline.opened import Pipeline

IDLE_SECONDS = 30 * 60.0  # after which an old version is closed
_CLAIMED_SECONDS = 5.0

Change = Literal["added", "changed", "unchanged", "removed", "failed", "scanning"]


@dataclass(eq=False)
class Listing:
    name: str
    newest: Pipeline | None = None
    old: dict[str, Pipeline] = field(default_factory=dict)  # by version
    used: dict[str, float] = field(default_factory=dict)  # when each version last was
    # What became of the last try to open or check an old version, and when.
    tried: dict[str, tuple[Error | None, float]] = field(default_factory=dict)
    reviving: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    change: Change = "scanning"  # what the last reading of the file made of it
    rows_before: int | None = None
    error: str | None = None
    ended: list[str] = field(default_factory=list)  # the versions that the last reading ended
    spec: PipelineSpec | None = None  # that was last read
    watch: ScanWatch | None = None  # set during a scan
    loading: asyncio.Task[None] | None = None

    def open_versions(self) -> list[Pipeline]:
        """The newest comes last."""
        return [*self.old.values(), *filter(None, [self.newest])]

    def open_version(self, version: str) -> Pipeline | None:
        is_newest = self.newest and self.newest.version == version
        return self.newest if is_newest else self.old.get(version)

    def replace_newest(self, pipeline: Pipeline | None) -> None:
        if self.newest:
            self.old[self.newest.version] = self.newest
            self.claim(self.newest.version)
        self.newest = pipeline
        if pipeline:
            self.old.pop(pipeline.version, None)

    def claim(self, version: str) -> None:
        """Keeps it for a moment, since some gateway may still give it to new loaders."""
        soon_idle = time.monotonic() - IDLE_SECONDS + _CLAIMED_SECONDS
        self.used[version] = max(self.used.get(version, soon_idle), soon_idle)

    def idle_versions(self) -> list[str]:
        since = time.monotonic() - IDLE_SECONDS
        return [version for version in self.old if self.used.get(version, since) <= since]

    def close(self, version: str) -> None:
        del self.old[version]
        self.used.pop(version, None)
        self.tried.pop(version, None)
