"""A gateway that is one of several processes behind the same ports, and answers for them all."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable

from prometheus_client import ProcessCollector

from batchwell.wire.errors import Unavailable
from batchwell.wire.messages import Report, Request
from batchwell_service.base.processes import pack
from batchwell_service.gateway import crew_messages as crew
from batchwell_service.gateway import whole_status
from batchwell_service.gateway.core import Figures, Gateway
from batchwell_service.gateway.monitor import MAX_ID_CHARACTERS, check_report
from batchwell_service.gateway.stream import Stream
from batchwell_service.pipeline.catalog import Catalog

log = logging.getLogger("batchwell")


class CrewMember(Gateway):
    def __init__(self, catalog: Catalog, place: crew.Place, stop: Callable[[], None]) -> None:
        super().__init__(catalog, place.order.budget)
        self.processes, self._stop = place.order.processes, stop
        self._why_crew_is_not_ready: str | None = "the gateway is starting"
        self._whole: asyncio.Future[crew.Whole] | None = None
        self._usage = ProcessCollector(registry=None)
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._talking = asyncio.create_task(self._talk(place.channel.dup()))

    @property
    def why_not_ready(self) -> str | None:
        return self._why_crew_is_not_ready

    async def open(self, request: Request) -> Stream:
        stream = await super().open(request)
        if request.trainer and request.trainer.isascii():
            self._send(crew.Opened(request.trainer[:MAX_ID_CHARACTERS]))
        return stream

    def report(self, report: Report) -> None:
        """It may have come on a connection of its own, and so to any process."""
        check_report(report)
        trainer = self.monitor.trainers.get((report.pipeline, report.trainer[:MAX_ID_CHARACTERS]))
        if trainer and trainer.streams:
            super().report(report)
        else:
            with contextlib.suppress(UnicodeError):  # no loader has such a name
                self._send(crew.Relayed(report))

    async def figures(self) -> Figures:
        if not self._whole:
            self._whole = asyncio.get_running_loop().create_future()
            self._send(crew.Gather())
        whole = await asyncio.shield(self._whole)
        counts, parts = whole.counts, whole.parts
        views = {number: part.view for number, part in parts.items() if part.view}
        status = whole_status.joined(views, self.processes, counts) if views else None
        return Figures(status, counts, {number: part.usage for number, part in parts.items()})

    def _send(self, message: crew.ToParent) -> None:
        self._outbox.put_nowait(pack(message))

    async def _talk(self, channel: socket.socket) -> None:
        try:
            reader, writer = await asyncio.open_connection(sock=channel)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._pulse())
                tasks.create_task(self._hear(reader))
                while True:
                    writer.write(await self._outbox.get())
        except Exception:
            log.exception("the talk with the parent process failed")
            self._stop()

    async def _pulse(self) -> None:
        while True:
            listings = self._catalog.listings.items()
            versions = {name: each.newest.version for name, each in listings if each.newest}
            own, endless = super().why_not_ready, len(self._endless_streams())
            self._send(crew.Pulse(not self.is_scanning, own, endless, versions))
            await asyncio.sleep(crew.PULSE_SECONDS)

    async def _hear(self, reader: asyncio.StreamReader) -> None:
        async for message in crew.messages(reader, crew.FromParent):
            match message:
                case crew.Relayed(report):
                    super().report(report)
                case crew.Gather():
                    self._send(self._part())
                case crew.Whole() if self._whole:
                    self._whole.set_result(message)
                    self._whole = None
                case crew.Readiness(why_not_ready):
                    self._why_crew_is_not_ready = why_not_ready
                case crew.Shed():
                    self._shed()
                case crew.Stop():
                    self._stop()

    def _part(self) -> crew.Part:
        usage = {it.name: it.value for family in self._usage.collect() for it in family.samples}
        view = None
        with contextlib.suppress(Unavailable):
            standings = self.versions.standings()
            view = whole_status.view_of(self.status(), standings, self._serving(), self.monitor)
        return crew.Part(self.counts(), usage, view)

    def _endless_streams(self) -> list[Stream]:
        """The others end every few seconds, and their next calls spread by chance."""
        return [stream for stream in self._streams if stream.sent and not stream.request.limit]

    def _shed(self) -> None:
        if streams := self._endless_streams():
            newest = min(streams, key=lambda stream: stream.trainer.meter.totals["batches"])
            newest.close("the stream is being moved to a gateway process that has fewer")
