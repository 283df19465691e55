"""Reads the file and the data again, when this process is told to or another has been."""

import asyncio
import contextlib
import functools
import logging
import os
import secrets
import time
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from batchwell.wire.errors import Error, Unavailable
from batchwell_service.app.lifecycle import GATHERING_SECONDS, open_first
from batchwell_service.app.outcomes import log_outcomes, outcomes_of
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.threads import on_daemon_thread
from batchwell_service.broker.notices import Answer, Ask, Notice, have_one_in_common
from batchwell_service.pipeline.catalog import Catalog, Entries
from batchwell_service.pipeline.config import SCAN, file_fingerprint, read_entries
from batchwell_service.worker.pool import Pool

if TYPE_CHECKING:
    from batchwell_service.broker.redis.board import Board
    from batchwell_service.gateway.core import Gateway

log = logging.getLogger("batchwell")

_TICK_SECONDS = 0.5
_HEARING_SECONDS = 3 * _TICK_SECONDS  # in which all that are well hear of a reload
# After the last question, for which all keep their answers up.
_AWAITED_SECONDS, _AWAITED_SECONDS_WHEN_DONE = 60.0, 5.0
_MOST_AWAITED, _MOST_REMEMBERED = 16, 1024

T = TypeVar("T")


class Reloader:
    def __init__(
        self,
        own_id: str,
        catalog: Catalog,
        pool: Pool | None,
        gateway: "Gateway | None",
        redis_url: str | None,
    ) -> None:
        self._id, self._catalog, self._pool = own_id, catalog, pool
        self._gateway, self._path = gateway, fingerprint(os.fsencode(catalog.file.absolute()))
        self._board: Board | None = None
        if redis_url:
            from batchwell_service.broker.redis import board

            self._board = board.Board(redis_url)
        self._running: asyncio.Task[None] | None = None
        self._others: list[Notice] = []
        self._ask: Ask | None = None
        self._heard: dict[str, Ask] | None = None  # by token; None before the first look
        self._answered: dict[str, float] = {}  # when each token was taken up
        self._unasked: set[str] = set()  # the tokens whose asks have yet to be posted
        self._awaited: dict[str, float] = {}  # until when each token is
        self._files_read: dict[str, float] = {}  # when each fingerprint last was
        self._reading = asyncio.Lock()
        self._work: set[asyncio.Task[None]] = set()

    async def open_first(self, entries: Entries) -> None:
        """The first scan, which answers all that has been asked so far."""
        await self._note_file()
        with contextlib.suppress(Unavailable):
            await self.look()
        for ask in (each.ask for each in self._others):
            if ask and self._heard and None in ask.found.values():  # it is not in the store yet
                self._heard.pop(ask.token, None)
        await open_first(self._catalog, entries)
        # The old versions that running jobs need, in time for the first worker processes.
        if self._board and self._pool:
            with contextlib.suppress(Unavailable):
                self._hold_versions(await self._board.notices.read())
        listings = self._catalog.listings.values()
        if reviving := [task for listing in listings for task in listing.reviving.values()]:
            await asyncio.wait(reviving, timeout=GATHERING_SECONDS)

    def start(self) -> None:
        self._running = asyncio.create_task(self._run())
        if self._gateway:
            self._gateway.reloading, self._gateway.versions.notices = self.report, self.look

    async def close(self) -> None:
        for task in filter(None, (self._running, *self._work)):
            task.cancel()
        if self._board:
            with contextlib.suppress(Unavailable, TimeoutError):
                await asyncio.wait_for(self._board.notices.leave(self._id), 0.5)
            self._board.close()

    async def _run(self) -> None:
        while True:
            with contextlib.suppress(Unavailable):  # the broker logs an outage
                await self._post()
                await self.look(is_routine=True)
                await self._catch_up()
            self._catalog.close_idle()
            await asyncio.sleep(_TICK_SECONDS)

    def ask(self, token: str | None = None) -> None:
        """Reloads here, and has all others of the deployment do so."""
        self._unasked.add(token := token or secrets.token_hex(8))
        self._begin(token, is_asker=True)

    async def report(self, token: str) -> dict[str, Any]:
        """Asks for this reload unless it is under way, and says how far all have come."""
        await self.look()  # behind a balancer, another gateway may have been asked
        if token not in self._answered:
            self.ask(token)
        waited = time.monotonic() - self._answered[token]
        self._await(token, _AWAITED_SECONDS)
        answers = [self._answer()]
        if self._board:
            answers += [it for it in await self._board.answers.read() if it.id != self._id]
        answers = [answer for answer in answers if token in answer.tokens]
        silent = sorted(self._fellows() - {answer.id for answer in answers})
        is_heard = not self._board or (waited > _HEARING_SECONDS and not silent)
        if is_done := is_heard and all(answer.is_done for answer in answers):
            self._await(token, _AWAITED_SECONDS_WHEN_DONE)
        return {"is_done": is_done, "answers": msgspec.to_builtins(answers), "silent": silent}

    async def look(self, is_routine: bool = False) -> list[Notice]:
        """Follows what the others have posted, and returns that."""
        if not self._board:
            return []
        read = self._board.notices.recent if is_routine else self._board.notices.read
        self._others = [each for each in await read() if each.id != self._id]
        self._follow_asks()
        self._hold_versions(self._others)
        if self._gateway:
            self._gateway.cohorts.hear(each.starts for each in self._sharing_trainers())
        return self._others

    def _hold_versions(self, notices: list[Notice]) -> None:
        for notice in notices:
            for versions, is_used in ((notice.used, True), (notice.offered, False)):
                for name in versions:
                    for version in versions[name]:
                        self._catalog.hold(name, version, is_used)

    def _follow_asks(self) -> None:
        asks = {each.ask.token: each.ask for each in self._others if each.ask}
        heard, ours = asks if self._heard is None else self._heard, self._versions()
        # One that is missed for a moment, as after a flush, is not new when it is back.
        self._heard = _last(heard | asks, _MOST_REMEMBERED)
        # An awaited one may have been asked before this process began, or replaced by a later one.
        for notice in self._others if self._running else ():
            if have_one_in_common(notice.versions, ours):
                for token in sorted(notice.awaited, key=asks.__contains__):
                    self._begin(token)
        for token in asks.keys() - heard.keys() - self._answered.keys():
            if have_one_in_common(asks[token].versions, ours):
                self._begin(token)
            else:
                self._keep(self._follow_if_same_file(asks[token]))

    def _await(self, token: str, seconds: float) -> None:
        self._awaited.pop(token, None)
        self._awaited = _last(self._awaited | {token: time.monotonic() + seconds}, _MOST_AWAITED)

    def _versions(self) -> dict[str, list[str]]:
        listings = self._catalog.listings.items()
        return {name: [each.version for each in it.open_versions()] for name, it in listings}

    def _peers(self) -> list[Notice]:
        ours = self._versions()
        return [
            each
            for each in self._others
            if have_one_in_common(each.versions, ours)
            or (each.ask and each.ask.token in self._answered)
        ]

    def _sharing_trainers(self) -> list[Notice]:
        """A gateway that was restarted on other data has no version in common with the rest."""
        peers = {each.id for each in self._peers()}
        ours = {self._path, *self._files_read}
        return [each for each in self._others if each.id in peers or ours.intersection(each.file)]

    def _fellows(self) -> set[str]:
        """The gateways and workers that are sure to follow a reload."""
        queues = {each.queue for each in self._catalog.open_versions()}
        workers = self._gateway.workers() if self._gateway else []
        serving = (each for each in workers if any(it.queue in queues for it in each.offers))
        return {*(it.id for it in self._peers()), *(it.id for it in serving)} - {self._id}

    def _begin(self, token: str, is_asker: bool = False) -> None:
        if token not in self._answered:
            self._answered = _last(self._answered | {token: time.monotonic()}, _MOST_REMEMBERED)
            self._keep(self._reload(token, is_asker))

    def _keep(self, work: Any) -> None:
        self._work.add(task := asyncio.create_task(work))
        task.add_done_callback(self._work.discard)

    async def _follow_if_same_file(self, ask: Ask) -> None:
        if await on_daemon_thread(file_fingerprint, self._catalog.file) == ask.file:
            self._begin(ask.token)

    async def _catch_up(self) -> None:
        """For a file that reaches this machine after the reload did, as a ConfigMap may."""
        asks = (each.ask for each in self._others if each.ask and each.ask.token in self._answered)
        if missed := {
            ask.file: ask.token
            for ask in asks
            if self._files_read.get(ask.file, -float("inf")) < self._answered[ask.token]
        }:
            now = await on_daemon_thread(file_fingerprint, self._catalog.file)
            if now in missed and not self._work:
                self._keep(self._reload(missed[now], is_asker=False))

    async def _reload(self, token: str, is_asker: bool) -> None:
        askers = set() if is_asker else self._askers_of(token)
        log.info("reloading %s", self._catalog.file)
        async with self._reading:
            file = await self._note_file()
            try:
                entries = await on_daemon_thread(read_entries, self._catalog.file)
            except Error as error:
                self._catalog.file_error = str(error)
                log.error("the reload failed, and changed nothing: %s", error)
                entries = None
            found = dict[str, str | None]()
            if is_asker:
                found |= dict.fromkeys(entries if entries and self._catalog.index_store else ())
                self._ask = Ask(token, file, self._versions(), found)
                self._unasked.discard(token)
                with contextlib.suppress(Unavailable):
                    await self._post()
            if entries is None:
                return
            self._catalog.file_error = None
            self._catalog.load(entries, functools.partial(self._found_by, askers))
        while self._catalog.scanning or None in found.values():
            for name in found.keys() - self._catalog.scanning:
                listing = self._catalog.listings[name]
                found[name] = (
                    listing.newest.version if listing.newest and not listing.error else SCAN
                )
            await asyncio.sleep(0.05)
        log_outcomes(outcomes_of(self._catalog, self._pool, None))

    def _askers_of(self, token: str) -> set[str]:
        """Also one that has asked again since."""
        asking = {it.id for it in self._others if it.ask and it.ask.token == token}
        return asking or {it.id for it in self._others if token in it.awaited}

    async def _found_by(self, askers: set[str], name: str) -> str:
        """Waits for the version that the asker publishes. One who is waited for never waits."""
        while not (self._ask and None in self._ask.found.values()):
            asks = [it.ask for it in self._others if it.ask and it.id in askers]
            if (version := asks[0].found.get(name, SCAN) if asks else SCAN) is not None:
                return version
            await asyncio.sleep(0.05)
        return SCAN

    async def _note_file(self) -> str:
        file = await on_daemon_thread(file_fingerprint, self._catalog.file)
        self._files_read.pop(file, None)
        self._files_read = _last(self._files_read | {file: time.monotonic()}, _MOST_REMEMBERED)
        return file

    def _answer(self) -> Answer:
        is_done = not self._work and (not self._pool or self._pool.is_settled)
        versions = self._gateway.versions if self._gateway else None
        outcomes = (
            [] if self._catalog.file_error else outcomes_of(self._catalog, self._pool, versions)
        )
        role = "gateway" if self._gateway else "worker"
        awaited = {*self._awaited, *(token for each in self._others for token in each.awaited)}
        tokens = sorted(awaited & self._answered.keys())
        return Answer(self._id, role, tokens, is_done, self._catalog.file_error, outcomes)

    async def _post(self) -> None:
        if not self._board:
            return
        now = time.monotonic()
        self._awaited = {token: until for token, until in self._awaited.items() if until > now}
        file = [self._path, *_last(self._files_read, 1)]
        notice = Notice(
            self._id, file, ask=self._ask, awaited=list(self._awaited.keys() - self._unasked)
        )
        if gateway := self._gateway:
            notice.versions = self._versions()
            notice.offered, notice.used = gateway.versions.offered(), gateway.versions.used()
            everywhere = [each.versions for each in (notice, *self._sharing_trainers())]
            notice.starts = gateway.cohorts.starts(
                name
                for name in notice.versions
                if len({version for each in everywhere for version in each.get(name, ())}) > 1
            )
        if gateway or self._ask:
            await self._board.notices.report(notice)
        if any(each.awaited for each in (notice, *self._others)):
            answer = self._answer()
            if answer.tokens:
                await self._board.answers.report(answer)


def _last(entries: dict[str, T], count: int) -> dict[str, T]:
    return dict(list(entries.items())[-count:])
