"""Ready-made frames from Redis through one gateway to a loader, beside a bare grpc.aio stream."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Generator
from pathlib import Path

from batchwell import Loader
from batchwell._transport.grpc import GrpcTransport
from batchwell._transport.grpc_direct import DirectCall
from batchwell.wire import proto
from batchwell.wire.frames import MAX_FRAME, Buffer
from batchwell.wire.messages import Request
from batchwell_service.broker.redis.broker import RedisBroker
from batchwell_service.broker.task import Manifest
from batchwell_service.gateway.requests import resolve
from batchwell_service.gateway.schedule import Schedule
from benchmarks.measure import BATCH_SIZE
from tests.harness.batches import open_pipeline
from tests.harness.processes import Fleet, free_port
from tests.harness.toy import toy_entry, write_pipelines

BARE, OURS = "a bare grpc.aio stream, read by grpcio", "Batchwell, Redis to a loader"
BARE_DIRECT = "the same, read by the loader's reader"
_STEPS, _SAMPLE_BYTES = 100, 420_000

# With the gateway's event loop and allocator settings, and no protobuf.
_BARE_SERVER = f"""
import os, sys, grpc, uvloop
from batchwell.wire import proto
from batchwell_service.app.tuning import tune_service_process

async def stream(request, context):
    message = proto.pack_frame(os.urandom({MAX_FRAME}))
    while True:
        await context.write(message)

async def main():
    server, methods = grpc.aio.server(), {{"Stream": grpc.unary_stream_rpc_method_handler(stream)}}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(proto.SERVICE, methods)])
    server.add_insecure_port("127.0.0.1:" + sys.argv[1])
    await server.start()
    print("listening")
    await server.wait_for_termination()

tune_service_process()
uvloop.run(main())
"""


def megabytes_a_second(scratch: Path, seconds: float) -> dict[str, float]:
    seconds = min(seconds, 10)  # stored frames expire
    rates = {
        BARE: _bare(scratch, seconds, _read_by_grpcio),
        BARE_DIRECT: _bare(scratch, seconds, _read_directly),
        OURS: _ours(scratch, seconds),
    }
    return {who: rate / 1e6 for who, rate in rates.items()}


def _read_by_grpcio(address: str) -> Generator[Buffer, None, None]:
    with GrpcTransport(address, None)._channel(2 * MAX_FRAME) as channel:
        yield from channel.unary_stream(f"/{proto.SERVICE}/Stream")(b"")


def _read_directly(address: str) -> Generator[Buffer, None, None]:
    yield from DirectCall(address, [], Request("bare", 1), 30).frames()


def _bare(
    scratch: Path, seconds: float, read: Callable[[str], Generator[Buffer, None, None]]
) -> float:
    with Fleet(scratch / "logs") as fleet:
        port = free_port()
        fleet.script(_BARE_SERVER, port).await_log("listening")
        with contextlib.closing(read(f"grpc://127.0.0.1:{port}")) as messages:
            sum(map(len, itertools.islice(messages, 1000)))
            started, size = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - started) < seconds:
                size += len(next(messages))
    return size / elapsed


def _ours(scratch: Path, seconds: float) -> float:
    file = write_pipelines(scratch, toy=toy_entry(_STEPS * BATCH_SIZE, size=_SAMPLE_BYTES))
    with Fleet(scratch / "logs") as fleet:
        redis = fleet.redis()
        worker, gateway = fleet.worker(file, redis.url, 2), fleet.gateway(file, redis.url)
        epoch_bytes = asyncio.run(_store_an_epoch(file, redis.url))
        worker.kill()
        with Loader(gateway.grpc, "toy", BATCH_SIZE, shuffle=False) as loader:

            def one_pass() -> int:
                loader.set_epoch(0)
                assert sum(1 for _ in loader) == _STEPS
                return epoch_bytes

            one_pass()
            started, size = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - started) < seconds:
                size += one_pass()
    return size / elapsed


async def _store_an_epoch(file: Path, url: str) -> int:
    """Asks for it as a second gateway would, and never lets go."""
    pipeline, request = open_pipeline(file, "toy"), Request("toy", BATCH_SIZE)
    _, variant, plan, _ = resolve(request, {"toy": pipeline})
    schedule = Schedule(request, pipeline, variant, plan)
    tasks, broker = [(await schedule.next()).task for _ in range(_STEPS)], RedisBroker(url, 30)
    while not all(isinstance(state, Manifest) for state in await broker.want(tasks)):
        await asyncio.sleep(0.2)
    size = sum(manifest.size for manifest in await broker.want(tasks))
    await broker.close()
    return size
