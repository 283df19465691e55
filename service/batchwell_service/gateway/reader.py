"""Reads a stream's frames from the broker, while those before them are being sent."""

import asyncio

from batchwell.wire.frames import Buffer
from batchwell_service.broker.base import Broker
from batchwell_service.broker.task import Manifest, Task


class FrameReader:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._reading: asyncio.Task[list[Buffer]] | None = None
        self._place: tuple[str, int] | None = None  # its attempt and first frame

    def begin(self, task: Task, manifest: Manifest, first: int) -> "asyncio.Task[list[Buffer]]":
        """Starts on the frames that are likely to be asked for next."""
        if not self._reading or self._place != (manifest.attempt, first):
            self.drop()
            self._reading = asyncio.create_task(self._broker.read(task, manifest, first))
            self._place = (manifest.attempt, first)
        return self._reading

    async def read(self, task: Task, manifest: Manifest, first: int) -> list[Buffer]:
        reading, self._reading = self.begin(task, manifest, first), None
        return await reading

    def drop(self) -> None:
        reading, self._reading = self._reading, None
        if reading and not reading.cancel() and not reading.cancelled():
            reading.exception()  # or asyncio would log it
