"""A service's pipelines, each in its versions. Each is opened by itself, and fails alone."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from batchwell.wire.errors import Changed, Error, InvalidInput, NotFound, Unavailable
from batchwell_service.base.options import suggest
from batchwell_service.base.threads import on_daemon_thread
from batchwell_service.data.scanning import ScanWatch, current_watch
from batchwell_service.pipeline import opening
from batchwell_service.pipeline.archive import Archive, NotKept
from batchwell_service.pipeline.blueprint import Blueprint
from batchwell_service.pipeline.config import NEWEST, PipelineSpec, only_pipeline
from batchwell_service.pipeline.listing import Listing
from batchwell_service.pipeline.opened import Pipeline
from batchwell_service.usercode.editions import note_edition
from batchwell_service.usercode.edits import edit_error, edited_file

log = logging.getLogger("batchwell")

Entries = Mapping[str, PipelineSpec | Blueprint | Error]
Wanted = Callable[[str], Awaitable[str]]  # by a pipeline's name, what to take from the index store

_SCANS_AT_ONCE, _SECONDS_OF_A_TURN = 2, 2.0  # a longer scan goes on beside the next
_CHECKED_SECONDS, _REFUSED_SECONDS = 60.0, 2.0
_SECONDS_BETWEEN_TRIES = 30.0  # to open a version that is needed elsewhere
_ANSWER_SECONDS = 1.5  # within a client's patience
_SECONDS_BETWEEN_NOTES = 3600.0
_MOST_REMEMBERED = 256


class Catalog:
    def __init__(
        self, file: Path, cache_dir: Path, has_workers: bool = True, index_store: str | None = None
    ) -> None:
        self.index_store = index_store
        self.file, self.listings = file, dict[str, Listing]()
        self.on_change: Callable[[], None] = lambda: None
        self.file_error: str | None = None  # why the last reload could not read the file
        self._cache_dir, self._has_workers = cache_dir, has_workers
        self._archive = Archive(cache_dir, file)
        self._scans = asyncio.Semaphore(_SCANS_AT_ONCE)
        self._wanted: Wanted | None = None
        self._noted: dict[tuple[str, str], float] = {}

    @classmethod
    def of(cls, pipeline: Pipeline) -> "Catalog":
        """For one that is open already."""
        assert pipeline.cache_dir
        catalog = cls(pipeline.spec.file, pipeline.cache_dir)
        catalog.listings[pipeline.name] = Listing(pipeline.name, pipeline, change="added")
        catalog._archive.keep(pipeline)
        return catalog

    @property
    def scanning(self) -> list[str]:
        return [name for name, listing in self.listings.items() if listing.loading]

    def open_versions(self) -> list[Pipeline]:
        return [each for listing in self.listings.values() for each in listing.open_versions()]

    def load(self, entries: Entries, wanted: Wanted | None = None) -> None:
        """Begins to open these. Names that are not among them get no new loaders."""
        self._wanted = wanted
        known = {name: self.listings.get(name) or Listing(name) for name in entries}
        gone = {name: each for name, each in self.listings.items() if name not in entries}
        self.listings = known | gone
        for name, listing in self.listings.items():
            listing.tried.clear()
            self._load(listing, entries.get(name))

    def listing(self, name: str, version: str = "") -> Listing:
        """An empty name asks for the only one."""
        names = [name for name, each in self.listings.items() if each.change != "removed"]
        listing = self.listings.get(name := name or only_pipeline(names))
        if not listing or (name not in names and version not in listing.old):
            raise NotFound(f"there is no pipeline {name[:100]!r}; {suggest(name[:100], names)}")
        return listing

    def newest(self, listing: Listing) -> Pipeline:
        if listing.newest:
            return listing.newest
        raise self._why_unserved(listing)

    async def version(self, listing: Listing, version: str, is_checked: bool) -> Pipeline:
        """Opens an old one again if need be. Raises Changed if it cannot be had.

        `is_checked` also refuses one that is open, but whose files have changed.
        """
        for has_waited in (False, True):
            pipeline = listing.open_version(version)
            refusal, when = listing.tried.get(version, (None, -float("inf")))
            age = time.monotonic() - when
            if pipeline and (pipeline is listing.newest or not is_checked):
                return pipeline
            if pipeline and not refusal and age < _CHECKED_SECONDS:
                return pipeline
            if listing.loading and (refusal or not listing.newest):  # it may bring this version
                raise self._why_unserved(listing)
            if refusal and age < _REFUSED_SECONDS:
                raise type(refusal)(*refusal.args)
            if not has_waited:
                reviving = self._revive(listing, version, is_used=True)
                await asyncio.wait([reviving], timeout=_ANSWER_SECONDS)
        raise Unavailable(f"version {version:.32} of {listing.name!r} is being checked")

    def hold(self, name: str, version: str, is_used: bool) -> None:
        """Keeps a version open that loaders use elsewhere, or that new ones are offered."""
        if not (listing := self.listings.get(name)):
            return
        if listing.open_version(version):
            self._keep_open(listing, version, is_used)
        elif not listing.loading and listing.change != "removed":
            _, when = listing.tried.get(version, (None, -float("inf")))
            if time.monotonic() - when > _SECONDS_BETWEEN_TRIES:
                self._revive(listing, version, is_used)

    def note_use(self, name: str, version: str) -> None:
        now = self.listings[name].used[version] = time.monotonic()
        if now >= self._noted.get((name, version), now):
            self._noted[name, version] = now + _SECONDS_BETWEEN_NOTES
            on_daemon_thread(self._archive.note_use, name, version)

    def close_idle(self) -> None:
        for listing in self.listings.values():
            for version in listing.idle_versions():
                log.info("pipeline %r: version %s is idle, and is closed", listing.name, version)
                listing.close(version)
                self._noted.pop((listing.name, version), None)
                self.on_change()

    def close(self) -> None:
        for listing in self.listings.values():
            if listing.watch:
                listing.watch.stop()

    def _keep_open(self, listing: Listing, version: str, is_used: bool) -> None:
        if is_used:
            self.note_use(listing.name, version)
        else:
            listing.claim(version)

    def _why_unserved(self, listing: Listing) -> Error:
        if listing.loading:
            progress = listing.watch and listing.watch.progress
            return Unavailable(f"{listing.name!r} is being scanned ({progress or 'starting'})")
        return InvalidInput(f"{listing.error}; when that is mended, run `batchwell reload`")

    def _load(self, listing: Listing, entry: PipelineSpec | Blueprint | Error | None) -> None:
        spec = entry.spec if isinstance(entry, Blueprint) else entry
        if listing.watch and listing.spec:
            # A scan of files is left to end, or frequent reloads would keep it from ever doing so.
            is_same = isinstance(spec, PipelineSpec) and spec.entry == listing.spec.entry
            if not is_same or listing.watch.runs_user_code:
                listing.watch.stop()
        if not listing.loading:
            listing.rows_before = len(listing.newest.default) if listing.newest else None
            listing.ended = []
        if entry and listing.change == "removed":
            listing.change = "scanning"
        listing.spec = spec if isinstance(spec, PipelineSpec) else None
        listing.loading = asyncio.create_task(self._follow(listing, entry, listing.loading))

    async def _follow(
        self,
        listing: Listing,
        entry: PipelineSpec | Blueprint | Error | None,
        earlier: asyncio.Task[None] | None,
    ) -> None:
        before = listing.newest
        if earlier:
            await earlier
        if listing.loading is not asyncio.current_task():  # the file was read once more
            return
        try:
            if isinstance(entry, Error):
                raise entry
            await self._adopt(listing, await self._open(listing, entry) if entry else None, before)
        except Exception as error:
            if not isinstance(error, Error):
                log.exception("pipeline %r could not be opened", listing.name)
            if listing.loading is asyncio.current_task():
                listing.change, listing.error = "failed", str(error) or repr(error)
        if listing.loading is asyncio.current_task():
            listing.loading = None

    async def _open(self, listing: Listing, entry: PipelineSpec | Blueprint) -> Pipeline:
        if self.index_store:
            wanted = await self._wanted(listing.name) if self._wanted else NEWEST
            if isinstance(entry, Blueprint):
                entry.spec = entry.spec.with_store(self.index_store, wanted)
            else:
                entry = entry.with_store(self.index_store, wanted)

        def work() -> Pipeline:
            began = time.time()
            if isinstance(entry, Blueprint):
                note_edition(entry.code_files())
            if isinstance(entry, Blueprint) and len(self.listings) == 1:  # in nobody's way
                pipeline = Pipeline.open(entry, self._cache_dir, self._has_workers)
            else:
                pipeline = opening.open_anew(entry, self._cache_dir, self._has_workers)
            if self.index_store:
                opening.publish(pipeline, began)
            if listing.newest and listing.newest.is_like(pipeline):
                pipeline = listing.newest
                pipeline.siblings.renew(lambda old, new: old.content == new.content)
            else:
                _announce(pipeline)
            self._archive.keep(pipeline)
            return pipeline

        listing.watch, context = ScanWatch(), contextvars.copy_context()
        context.run(current_watch.set, listing.watch)
        try:
            async with self._scans:
                scan = on_daemon_thread(lambda: context.run(work))
                await asyncio.wait([scan], timeout=_SECONDS_OF_A_TURN)
            return await scan
        finally:
            listing.watch = None

    async def _adopt(
        self, listing: Listing, pipeline: Pipeline | None, before: Pipeline | None
    ) -> None:
        replaced = [each for each in listing.open_versions() if each is not pipeline]
        edits = await on_daemon_thread(
            lambda: {it.version: edited_file(it.blueprint.code_files()) for it in replaced}
        )
        if pipeline is not listing.newest:
            listing.replace_newest(pipeline)
        for version, path in edits.items():
            if pipeline and path and version in listing.old:
                listing.close(version)
                listing.ended.append(version)
                listing.tried[version] = edit_error(path), time.monotonic()
        if not (pipeline and before):
            listing.change = "added" if pipeline else "removed"
        else:
            listing.change = "unchanged" if pipeline.version == before.version else "changed"
        listing.error = None
        self.on_change()

    def _open_old(self, listing: Listing, version: str) -> Pipeline:
        try:
            return opening.revive(self._archive, listing.name, version, self._cache_dir)
        except NotKept:
            if not (self.index_store and listing.newest):
                raise
        pipeline = opening.revive_from_store(listing.newest, version, self._cache_dir)
        self._archive.keep(pipeline)
        return pipeline

    def _revive(self, listing: Listing, version: str, is_used: bool) -> asyncio.Task[None]:
        async def revive() -> None:
            refusal = None
            try:
                if pipeline := listing.old.get(version):
                    await on_daemon_thread(opening.checked, pipeline)
                else:
                    pipeline = await on_daemon_thread(self._open_old, listing, version)
                if not listing.open_version(version):
                    log.info("pipeline %r: version %s is opened again", listing.name, version)
                    listing.old[version] = pipeline
                    self.on_change()
                self._keep_open(listing, version, is_used)
            except Error as error:
                refusal = error
            except Exception as error:
                log.exception("an old version of %r could not be opened", listing.name)
                refusal = Changed(repr(error))
            del listing.reviving[version]
            listing.tried.pop(version, None)
            listing.tried[version] = refusal, time.monotonic()
            if len(listing.tried) > _MOST_REMEMBERED:  # anyone may ask for any version
                del listing.tried[next(iter(listing.tried))]

        if version not in listing.reviving:
            listing.reviving[version] = asyncio.create_task(revive())
        return listing.reviving[version]


def _announce(pipeline: Pipeline) -> None:
    name, rows = pipeline.name, len(pipeline.default)
    log.info("pipeline %r has %d rows, in version %s", name, rows, pipeline.version)
    for notice in pipeline.notices():
        log.warning("pipeline %r: %s", name, notice)
