"""The parent of `serve --gateways`: it starts the gateway processes, and makes one of them all.

Each is a whole `serve` with a share of the workers and of the budget. They listen on the same two
ports, and the kernel deals the connections out. No batch passes through the parent.
"""

import asyncio
import collections
import contextlib
import logging
import math
import signal
import sys
import time
from collections.abc import Sequence

import uvloop

from batchwell.wire.errors import Error
from batchwell_service.app import lifecycle, logs
from batchwell_service.base.processes import pack, start_child
from batchwell_service.base.threads import on_daemon_thread
from batchwell_service.gateway import crew_messages as crew
from batchwell_service.gateway.access import Access

log = logging.getLogger("batchwell")

FROZEN_SECONDS = 60.0  # of silence, after which a process is replaced
_ANSWER_SECONDS = 1.5  # after which a status leaves a process out
_SECONDS_BETWEEN_SHEDS = 1.0
_UNEVENNESS = 1.1  # that is not worth a trainer's reconnection
_LEAST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0  # before a process is replaced
_CLOSING_SECONDS = 4.0
_MOST_TRAINERS = 16384
_STARTING = "the gateway is starting: it scans data and starts workers"


class _Member:
    def __init__(self, order: crew.Order) -> None:
        module, streams = "batchwell_service.cli.process", logs.unrelayed_streams()
        self.process, self.channel = start_child(module, streams, uses_all_cores=True)
        self.channel.sendall(pack(order))
        self.ended = on_daemon_thread(self.process.wait)
        self.writer: asyncio.StreamWriter | None = None
        self.pulse: crew.Pulse | None = None
        self.silent_seconds = 0.0
        self.part: crew.Part | None = None
        self.answered_at = 0.0
        self.has_answered = asyncio.Event()
        self.failure: str | None = None

    @property
    def has_started(self) -> bool:
        return bool(self.pulse and self.pulse.has_started)

    def send(self, message: crew.FromParent) -> None:
        if self.writer and not self.writer.is_closing():
            self.writer.write(pack(message))


class Crew:
    def __init__(self, orders: Sequence[crew.Order], access: Access) -> None:
        self._orders, self._access = orders, access
        self._members: dict[int, _Member] = {}  # by number, the oldest first
        self._has_started = self._is_stopping = False
        self._why_not_ready: str | None = _STARTING
        self._past_counts = crew.Counts(time.time())  # of processes that have ended
        self._hosts: collections.OrderedDict[str, _Member] = collections.OrderedDict()  # by trainer
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        signals = lifecycle.Signals()
        keepers = [asyncio.create_task(self._keep(number)) for number in range(len(self._orders))]
        signals.on_hangup(self._reload)
        try:
            await signals.until_stopped(self._watch(keepers))
        finally:
            self._is_stopping = True
            await self._stop(signals)

    async def _keep(self, number: int) -> None:
        """Raises if a process ends before all have started, as a single one would."""
        pause = _LEAST_PAUSE
        while not self._is_stopping:
            member = self._members[number] = _Member(self._orders[number])
            hearing = asyncio.create_task(self._hear(member))
            status = await member.ended
            await asyncio.wait([hearing], timeout=1)  # a program that it began may hold the channel
            hearing.cancel()
            del self._members[number]
            if member.part:
                self._past_counts += member.part.counts
            if self._is_stopping:
                return
            how = f"signal {-status}" if status < 0 else f"status {status}"
            ending = f"gateway process {number} (pid {member.process.pid}) ended with {how}"
            if not self._has_started:
                raise Error(member.failure or f"{ending} while it started; see the log")
            log.error("%s, and is replaced%s", ending, f": {member.failure}" * bool(member.failure))
            pause = _LEAST_PAUSE if member.has_started else min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _hear(self, member: _Member) -> None:
        reader, member.writer = await asyncio.open_connection(sock=member.channel)
        member.send(crew.Readiness(self._why_not_ready))
        with contextlib.closing(member.writer):
            async for message in crew.messages(reader, crew.ToParent):
                self._receive(member, message)

    def _receive(self, member: _Member, message: crew.ToParent) -> None:
        match message:
            case crew.Pulse():
                if self._has_started and message.has_started and not member.has_started:
                    self._reload_if_unlike(message)
                member.pulse, member.silent_seconds = message, 0.0
            case crew.Opened(trainer):
                self._hosts[trainer] = member
                self._hosts.move_to_end(trainer)
                if len(self._hosts) > _MOST_TRAINERS:
                    self._hosts.popitem(last=False)
            case crew.Relayed(report) if report.trainer in self._hosts:
                self._hosts[report.trainer].send(message)
            case crew.Gather():
                self._tasks.add(task := asyncio.create_task(self._gather_for(member)))
                task.add_done_callback(self._tasks.discard)
            case crew.Part():
                member.part, member.answered_at = message, time.monotonic()
                member.has_answered.set()
            case crew.Failed(reason):
                member.failure = reason

    async def _gather_for(self, asker: _Member) -> None:
        began, asked = time.monotonic(), [it for it in self._members.values() if it.pulse]
        for member in asked:
            member.has_answered.clear()
            member.send(crew.Gather())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                for member in asked:
                    await member.has_answered.wait()
        last = {number: it.part for number, it in self._members.items() if it.part}
        counts = sum((part.counts for part in last.values()), self._past_counts)
        parts = {n: part for n, part in last.items() if self._members[n].answered_at > began}
        asker.send(crew.Whole(counts, parts))

    async def _watch(self, keepers: list[asyncio.Task[None]]) -> None:
        shed_at = 0.0
        while True:
            ended, _ = await asyncio.wait(keepers, timeout=crew.PULSE_SECONDS)
            if failures := [error for keeper in ended if (error := keeper.exception())]:
                raise failures[0]
            self._end_the_frozen()
            self._tell_readiness()
            if time.monotonic() - shed_at > _SECONDS_BETWEEN_SHEDS:
                shed_at = time.monotonic()
                self._even_out()

    def _end_the_frozen(self) -> None:
        """Ticks are counted, since the parent may have been suspended too."""
        for number, member in self._members.items():
            member.silent_seconds += crew.PULSE_SECONDS
            if member.has_started and member.silent_seconds > FROZEN_SECONDS:
                log.error("gateway process %d has been silent for %g s", number, FROZEN_SECONDS)
                member.silent_seconds = 0.0
                member.process.kill()

    def _tell_readiness(self) -> None:
        """Once all have started, one that serves is enough: the others are being replaced."""
        members = self._members.values()
        is_new = not self._has_started and all(member.has_started for member in members)
        self._has_started |= is_new
        reasons = [it.pulse.why_not_ready for it in members if it.pulse and it.has_started]
        why = reasons[0] if reasons and all(reasons) else None
        why = why if self._has_started and reasons else _STARTING
        if why != self._why_not_ready:
            self._why_not_ready = why
            for member in members:
                member.send(crew.Readiness(why))
        if is_new:
            order = self._orders[0]
            log.info(
                "ready at %s, with %d gateway processes, %d local workers and the redis broker",
                self._access.addresses(order.grpc_port, order.http_port),
                len(self._orders),
                sum(each.workers for each in self._orders),
            )

    def _even_out(self) -> None:
        """The kernel deals by chance, and a stream of large batches would stay where it fell."""
        awake = (it for it in self._members.values() if it.silent_seconds < _ANSWER_SECONDS)
        loads = {
            it: it.pulse.endless_streams for it in awake if it.pulse and not it.pulse.why_not_ready
        }
        if len(loads) == len(self._orders):
            fullest = max(loads, key=loads.__getitem__)
            if loads[fullest] > _UNEVENNESS * math.ceil(sum(loads.values()) / len(loads)):
                fullest.send(crew.Shed())

    def _reload(self) -> None:
        """The others hear of it through Redis."""
        if oldest := next(iter(self._members.values()), None):
            oldest.process.send_signal(signal.SIGHUP)

    def _reload_if_unlike(self, newcomer: crew.Pulse) -> None:
        pulses = (it.pulse for it in self._members.values() if it.pulse and it.has_started)
        if any(pulse.versions != newcomer.versions for pulse in pulses):
            log.warning("the new gateway process has found other data or options, so all reload")
            self._reload()

    async def _stop(self, signals: lifecycle.Signals) -> None:
        members = list(self._members.values())

        async def await_ends(seconds: float) -> None:
            if members:
                await asyncio.wait([member.ended for member in members], timeout=seconds)

        for member in members:
            if member.pulse:
                member.send(crew.Stop())
            else:
                member.process.terminate()
        await signals.drain(lambda seconds: await_ends(seconds + 1))
        for number in (signal.SIGINT, signal.SIGKILL):
            for member in members:
                member.process.send_signal(number)
            await await_ends(_CLOSING_SECONDS)


def lead(
    processes: int, workers: int, budget: int, access: Access, grpc_port: int, http_port: int
) -> None:
    with (
        access.reserve(grpc_port, "--grpc-port") as grpc,
        access.reserve(http_port, "--http-port") as http,
    ):
        ports = grpc.getsockname()[1], http.getsockname()[1]
        shares = (workers // processes + (n < workers % processes) for n in range(processes))
        orders = [
            crew.Order(sys.argv[1:], processes, share, budget // processes, access.address, *ports)
            for share in shares
        ]
        uvloop.run(Crew(orders, access).run())
