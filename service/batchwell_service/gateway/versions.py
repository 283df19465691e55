"""Chooses the version of a pipeline that a request gets."""

import time
from collections.abc import Awaitable, Callable, Sequence

from batchwell.wire.errors import Changed, Unavailable
from batchwell.wire.messages import Request
from batchwell_service.broker.base import WorkerInfo
from batchwell_service.broker.notices import Notice
from batchwell_service.gateway.status import Standing
from batchwell_service.gateway.workforce import process_count, why_no_workers
from batchwell_service.pipeline import Pipeline
from batchwell_service.pipeline.archive import NotKept
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.pipeline.listing import Listing

_USED_SECONDS = 10.0  # after its last use here, for which the others are told of a version's use


class Versions:
    def __init__(self, catalog: Catalog, workers: Callable[[], Sequence[WorkerInfo]]) -> None:
        self.catalog, self._workers = catalog, workers
        self.notices: Callable[[], Awaitable[list[Notice]]] = _none  # of the other gateways, now
        self._defaults: dict[str, str] = {}
        self._used: dict[tuple[str, str], float] = {}

    def default(self, listing: Listing) -> Pipeline | None:
        """The newest, unless it has no workers yet and the one before it has."""
        if not (newest := listing.newest):
            return None
        last, workers = listing.old.get(self._defaults.get(listing.name, "")), self._workers()
        if last and not process_count(workers, newest.queue) and process_count(workers, last.queue):
            return last
        self._defaults[listing.name] = newest.version
        return newest

    def why_waiting(self, listing: Listing) -> str | None:
        if not listing.newest or self.default(listing) is listing.newest:
            return None
        reason = why_no_workers(self._workers(), listing.newest) or "its workers are starting"
        return f"new loaders do not get version {listing.newest.version} yet, since {reason}"

    async def candidates(self, request: Request) -> list[Pipeline]:
        """A request that names its bytes but no version may mean any that is open."""
        listing = self.catalog.listing(request.pipeline, request.version)
        if request.version:
            return [await self._named(listing, request)]
        default = self.default(listing) or self.catalog.newest(listing)
        others = (each for each in listing.open_versions() if each is not default)
        return [default, *others] if request.output_fingerprint else [default]

    def note_use(self, pipeline: Pipeline) -> None:
        self.catalog.note_use(pipeline.name, pipeline.version)
        self._used[pipeline.name, pipeline.version] = time.monotonic()

    def is_open(self, pipeline: Pipeline) -> bool:
        return bool(self.catalog.listings[pipeline.name].open_version(pipeline.version))

    def tick(self, streamed: set[Pipeline]) -> None:
        for pipeline in filter(self.is_open, streamed):
            self.note_use(pipeline)
        for listing in self.catalog.listings.values():
            if (default := self.default(listing)) and default is not listing.newest:
                listing.claim(default.version)
        since = time.monotonic() - _USED_SECONDS
        self._used = {key: when for key, when in self._used.items() if when > since}

    def standings(self) -> list[Standing]:
        """A removed pipeline is listed for as long as it has versions."""
        standings = []
        for name, listing in self.catalog.listings.items():
            pipeline, note = self.default(listing), self.why_waiting(listing)
            error = (pipeline and self.catalog.file_error) or listing.error
            if listing.change == "removed":
                if not listing.old:
                    continue
                note = "it is no longer in the pipelines file, so only running loaders get it"
            progress = listing.watch and listing.watch.progress
            scanning = (progress or "starting") if listing.loading else None
            old = tuple(listing.old.values())
            standings.append(Standing(name, pipeline, error, note, scanning, old))
        return standings

    def queues(self) -> dict[str, set[str]]:
        listings = self.catalog.listings.items()
        return {name: {each.queue for each in it.open_versions()} for name, it in listings}

    def offered(self) -> dict[str, list[str]]:
        """What new loaders get, or will once workers have it."""
        return {
            name: list({each.version for each in (it.newest, self.default(it)) if each})
            for name, it in self.catalog.listings.items()
        }

    def used(self) -> dict[str, list[str]]:
        used: dict[str, list[str]] = {}
        for name, version in self._used:
            used.setdefault(name, []).append(version)
        return used

    async def _named(self, listing: Listing, request: Request) -> Pipeline:
        version, is_running = request.version, bool(request.output_fingerprint)
        is_default = self._defaults.get(listing.name) == version
        try:
            return await self.catalog.version(listing, version, not (is_running or is_default))
        except Changed as error:
            lacks = f"version {version:.32} of {listing.name!r}"
            if isinstance(error, NotKept):
                others = await self.notices()  # which may begin a reload that has been asked for
                is_elsewhere = any(version in it.versions.get(listing.name, ()) for it in others)
                if listing.loading or is_elsewhere:
                    raise Unavailable(f"only another gateway has {lacks}") from None
            if is_running and not listing.newest:  # another gateway may have it whole
                raise Unavailable(listing.error) from None
            if not is_running:
                raise Changed(f"{lacks} cannot be kept: {error}") from None
            raise Changed(
                f"the pipeline {listing.name!r} has changed since this loader began, and its "
                f"version {version:.32} cannot be kept: {error}. Make a new loader"
            ) from None


async def _none() -> list[Notice]:
    return []
