"""What a tiny batch costs in CPU: for one loader, and for thousands of streams that all wait."""

import argparse
import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

import grpc
import uvloop

from batchwell import Loader
from batchwell.wire import proto
from batchwell.wire.frames import Kind, parse_frame, unpack_map
from batchwell.wire.messages import REPORT_SECONDS, Report, Request
from batchwell_service.app.tuning import tune_service_process
from benchmarks.measure import cpu_seconds, fresh_seed, measure, use_scratch_cache
from tests.harness.processes import Fleet
from tests.harness.toy import toy_entry, write_pipelines

_STREAMS_A_CONNECTION = 50


class Ranks:
    """One job's ranks, which say what loaders would. So many real ones would fill the machine."""

    def __init__(self, address: str, count: int) -> None:
        self.batches, self.begun = 0, 0
        self._report_seconds = REPORT_SECONDS
        self._count, self._seed = count, fresh_seed()
        self._channels = [
            grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
            for _ in range(-(-count // _STREAMS_A_CONNECTION))
        ]

    async def read(self, rank: int) -> None:
        channel, trainer = self._channels[rank // _STREAMS_A_CONNECTION], f"{self._seed}-{rank}"
        request = Request(
            "toy",
            1,
            seed=self._seed,
            rank=rank,
            world_size=self._count,
            trainer=trainer,
            bears_quiet=True,
        )
        call = channel.unary_stream(f"/{proto.SERVICE}/Stream")(proto.pack_request(request))
        reporting = None
        try:
            async for message in call:
                frame = parse_frame(proto.unpack_frame(message))
                assert frame.kind != Kind.ERROR, bytes(frame.payload)
                if frame.kind == Kind.STEP:
                    asked = unpack_map(frame.payload)["quiet"]
                    self._report_seconds = max(asked, REPORT_SECONDS)
                self.batches += frame.kind == Kind.DATA
                if frame.kind == Kind.DATA and not reporting:
                    self.begun += 1
                    reporting = asyncio.create_task(self._report(channel, trainer))
        finally:
            call.cancel()
            if reporting:
                reporting.cancel()

    async def _report(self, channel: grpc.aio.Channel, trainer: str) -> None:
        send = channel.unary_unary(f"/{proto.SERVICE}/Report")
        seconds = REPORT_SECONDS / 2
        while True:
            await asyncio.sleep(seconds)
            await send(proto.pack_report(Report(trainer, "toy", "", seconds, seconds)))
            seconds = self._report_seconds


async def gateway_cost(gateway, count: int, seconds: float) -> tuple[float, float]:
    """Batches a second, and the gateway's CPU ms for each."""
    ranks, reading = Ranks(f"127.0.0.1:{gateway.grpc_port}", count), []
    for rank in range(count):
        reading.append(asyncio.create_task(ranks.read(rank)))
        await asyncio.sleep(0.001)
    deadline = time.monotonic() + 60
    while ranks.begun < count and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    await asyncio.sleep(2)
    batches, cpu = ranks.batches, cpu_seconds(gateway.pid, False)
    await asyncio.sleep(seconds)
    batches, cpu = ranks.batches - batches, cpu_seconds(gateway.pid, False) - cpu
    for task in reading:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    return batches / seconds, 1000 * cpu / max(batches, 1)


def tiny_batch(gateway, parts: dict[str, int], seconds: float) -> str:
    with Loader(gateway.grpc, "toy", 1, seed=fresh_seed(), options={"sleep": 0}) as loader:
        rate = measure(loader.forever(), seconds, parts, warm_up=2)
    cpu = rate.cpu_ms_per_sample
    shares = " + ".join(f"{name} {ms:.2f}" for name, ms in cpu.items())
    return f"{rate.samples_per_second:.0f} batches/s, {sum(cpu.values()):.2f} ms = {shares}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--streams", type=int, nargs="*", default=[64, 1000, 4000])
    parser.add_argument("--sleep", type=float, default=0.004, help="seconds a batch, on 2 workers")
    parser.add_argument("--workers", nargs="+", default=["own", "separate"])
    arguments = parser.parse_args()
    tune_service_process()
    for whose in arguments.workers:
        with tempfile.TemporaryDirectory() as scratch, Fleet(scratch) as fleet:
            use_scratch_cache(Path(scratch))
            file = write_pipelines(scratch, toy=toy_entry(1_000_000, sleep=arguments.sleep))
            redis = fleet.redis()
            parts = {} if whose == "own" else {"workers": fleet.worker(file, redis.url, 2).pid}
            gateway = fleet.gateway(file, redis.url, 2 if whose == "own" else 0)
            parts |= {"Redis": redis.pid, "gateway": gateway.pid}
            print(f"{whose} workers, one loader: {tiny_batch(gateway, parts, arguments.seconds)}")
            first = None
            for count in arguments.streams:
                rate, ms = uvloop.run(gateway_cost(gateway, count, arguments.seconds))
                first = first or ms
                print(
                    f"  {count:,} streams: {rate:.0f} batches/s, {ms:.2f} ms of the gateway's CPU "
                    f"for each, {ms / first:.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()
