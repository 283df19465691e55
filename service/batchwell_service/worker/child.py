"""The supervisor's handle on one worker process."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import psutil

from batchwell_service.base.memory_file import memory_file
from batchwell_service.base.processes import LENGTH, pack, start_child
from batchwell_service.broker.task import Failure, Result, Task
from batchwell_service.pipeline import Pipeline
from batchwell_service.pipeline.trial import FACTORY_TIMEOUTS
from batchwell_service.worker.activity import Activity
from batchwell_service.worker.hints import hint_sockets, send_hint
from batchwell_service.worker.messages import Forget, Job, Opened, Paused, Reply, Served, Setup

TICK_SECONDS = 0.2
_FROZEN_SECONDS = 1.0
_REPLIES = msgspec.msgpack.Decoder(Reply)


@dataclass
class Death(Exception):
    how: str
    # The (row, draw) that may be to blame. None if the cause lay outside any sample.
    suspect: tuple[int, int] | None = None
    from_outside: bool = False
    in_read: bool = False


class Child:
    def __init__(
        self, pipelines: Sequence[Pipeline], caches: Mapping[str, int], redis_url: str | None
    ) -> None:
        """`caches` has a descriptor for each queue with a picture cache."""
        self.pipelines = {each.queue: each for each in pipelines}
        self._to_forget: list[str] = []
        self._is_talking = False
        self._hints, their_hints = hint_sockets()
        with their_hints, memory_file() as shared:
            self.activity = Activity(shared.fileno())
            self.activity.leave_sample()
            served = [
                Served(
                    each.spec.model_dump_json(),
                    [i.file.fileno() for i in each.indexes],
                    each.queue,
                    caches.get(each.queue),
                    each.blueprint.code_files(),
                )
                for each in pipelines
            ]
            self._setup = Setup(served, shared.fileno(), their_hints.fileno(), redis_url)
            lent = [shared.fileno(), their_hints.fileno(), *caches.values()]
            lent += [number for each in served for number in each.index_descriptors]
            self._process, self._channel = start_child("batchwell_service.worker.process", lent)
        self._channel.setblocking(False)
        self.pid = self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def start(self) -> dict[str, Failure]:
        """Returns when the process has opened its pipelines, with the queues that it could not.

        A Death's suspect is the place of the pipeline that was being opened.
        """
        reply = await self._exchange(self._setup, [], float("inf"))
        assert isinstance(reply, Opened)
        for queue in reply.refusals:
            del self.pipelines[queue]
        return reply.refusals

    async def run(self, job: Job, descriptors: list[int], sample_timeout: float) -> Result | Paused:
        """Raises Death, with the process gone, if it crashes, hangs or is frozen."""
        reply = await self._exchange(job, descriptors, sample_timeout)
        assert not isinstance(reply, Opened)
        return reply

    def forget(self, names: list[str]) -> None:
        """Frees these queues' pipelines and these paused attempts, once the process is idle."""
        for name in names:
            self.pipelines.pop(name, None)
        self._to_forget += names
        if self._to_forget and not self._is_talking:
            with contextlib.suppress(OSError):  # it has died
                self._channel.send(pack(Forget(self._to_forget)))
            self._to_forget = []

    def hint(self, task: Task) -> None:
        send_hint(self._hints, task)

    def kill(self) -> None:
        self._process.kill()

    async def close(self) -> None:
        self.kill()
        for _ in range(200):  # a process stuck in a disk's driver may outlast its kill
            if not self.is_alive:
                break
            await asyncio.sleep(0.005)
        self._channel.close()
        self._hints.close()

    async def _exchange(self, message: object, descriptors: list[int], patience: float) -> Reply:
        self._is_talking = True
        talk = asyncio.create_task(self._talk(pack(message), descriptors))
        try:
            await self._watch(talk, patience)
            return talk.result()
        except OSError:
            raise await self._cause_of_death() from None
        except BaseException:
            self.kill()
            raise
        finally:
            talk.cancel()
            self._is_talking = False
            self.forget([])

    async def _watch(self, talk: asyncio.Task[Reply], patience: float) -> None:
        # Ticks, not the clock: time in which the supervisor itself was suspended doesn't count.
        beats, stuck, frozen = -1, 0.0, 0.0
        while not (await asyncio.wait([talk], timeout=TICK_SECONDS))[0]:
            if not self.is_alive:  # its own children may keep the socket open
                raise ConnectionError
            stuck = stuck + TICK_SECONDS if beats == self.activity.beats else 0.0
            beats = self.activity.beats
            frozen = frozen + TICK_SECONDS if stuck and self._is_stopped() else 0.0
            if frozen >= _FROZEN_SECONDS:
                raise Death("was frozen", from_outside=True)
            seconds = patience * (FACTORY_TIMEOUTS if self.activity.is_making_dataset else 1)
            if stuck >= seconds and not frozen:
                if self.activity.is_reading:
                    raise Death(f"waited {patience:g} s for a read", in_read=True)
                raise Death(f"hung for {seconds:g} s (sample_timeout)", self.activity.sample)

    async def _talk(self, message: bytes, descriptors: list[int]) -> Reply:
        if descriptors:
            message = message[socket.send_fds(self._channel, [message[:4096]], descriptors) :]
        if message:
            await asyncio.get_running_loop().sock_sendall(self._channel, message)
        (size,) = LENGTH.unpack(await self._receive(LENGTH.size))
        reply: Reply = _REPLIES.decode(await self._receive(size))
        return reply

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            part = await asyncio.get_running_loop().sock_recv(self._channel, size - len(data))
            if not part:
                raise ConnectionError
            data += part
        return data

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    async def _cause_of_death(self) -> Death:
        for _ in range(100):
            if not self.is_alive:
                break
            await asyncio.sleep(0.01)
        self.kill()
        code, suspect = self._process.returncode or 0, self.activity.sample
        if code >= 0:
            return Death(f"exited with status {code}", suspect, from_outside=code == 0)
        if code == -signal.SIGKILL:
            return Death("was killed, perhaps for lack of memory", suspect, from_outside=True)
        return Death(f"crashed ({signal.strsignal(-code)})", suspect)
