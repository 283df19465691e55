"""A yardstick for cached photos: Redis, a grpc.aio server and the wire format, with no service.

One process stores batches, one forwards them, and one decodes them. There is no supervisor,
lease, plan, budget or recovery, and no batch is kept for another job. With Redis they fill two
cores; on more, the service's further workers can beat it.
"""

import itertools
import random
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import uvloop

from batchwell._buffers import BufferPool
from batchwell._transport.grpc_direct import DirectCall
from batchwell.wire import proto
from batchwell.wire.decode import decode_batch
from batchwell.wire.encode import encode_batch
from batchwell.wire.frames import count_and_size, data_frames, parse_frame
from batchwell.wire.messages import Request
from batchwell_service.app.tuning import tune_service_process
from batchwell_service.base.gathering import write_all
from batchwell_service.base.memory_file import memory_file
from batchwell_service.broker.task import Task
from batchwell_service.data.cache import PictureCache
from batchwell_service.worker.activity import Activity
from batchwell_service.worker.batch import BatchMaker
from benchmarks.measure import BATCH_SIZE, Rate, measure
from tests.harness.batches import open_pipeline
from tests.harness.processes import Fleet, free_port

_FRAMES = 7  # of a batch of `photos`
_BATCHES = 6  # in Redis at a time, as in a gateway's look-ahead
_COMMANDS_AHEAD = 3


def chain_rate(file: Path, makes_samples: bool, seconds: float) -> Rate:
    """Without `makes_samples`, the same few encoded batches are sent again and again."""
    with Fleet(file.parent / "logs") as fleet:
        redis, port = fleet.redis(), free_port()
        start = "from benchmarks import chain\nchain."
        storer = fleet.script(f"{start}store({redis.port}, {str(file)!r}, {makes_samples})")
        forwarder = fleet.script(f"{start}forward({redis.port}, {port})")
        forwarder.await_log("listening")
        parts = {"worker": storer.pid, "Redis": redis.pid, "relay": forwarder.pid}
        call = DirectCall(f"grpc://127.0.0.1:{port}", [], Request("photos", BATCH_SIZE), 30)
        return measure(_decoded(call), seconds, parts)


def _decoded(call: DirectCall) -> Iterator[dict[str, Any]]:
    payloads, buffers = (parse_frame(frame).payload for frame in call.frames()), BufferPool()
    while True:
        its_own = itertools.islice(payloads, _FRAMES)
        yield {"index": decode_batch(its_own, _FRAMES, allocate=buffers.allocate).rows}


def _connect(port: int) -> tuple[socket.socket, Any]:
    tune_service_process()
    link = socket.create_connection(("127.0.0.1", port))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link, link.makefile("rb", 256)


def _encoded(file: str) -> Iterator[list[memoryview]]:
    pipeline, memory, words = open_pipeline(Path(file), "photos"), memory_file(), memory_file()
    memory.truncate(4 << 30)
    variant, activity = pipeline.default, Activity(words.fileno())
    cache = PictureCache(memory.fileno(), len(variant.source), variant.source.item_version)
    pipeline.reader.cache = cache
    while True:
        rows = random.choices(range(len(variant)), k=BATCH_SIZE)
        task = Task("", "", 0, 0, rows, rows, [True] * BATCH_SIZE)
        pipeline.reader.begin_batch()
        yield encode_batch(BatchMaker(variant, task, activity, {}).batch())


def store(port: int, file: str, makes_samples: bool) -> None:
    (link, replies), batches = _connect(port), _encoded(file)
    if not makes_samples:
        batches = itertools.cycle([[memoryview(b"".join(next(batches)))] for _ in range(_BATCHES)])
    link.sendall(b"RPUSH room" + b" 1" * _BATCHES + b"\r\nBLPOP room 0\r\n")
    unread = 1 + 5  # lines
    for number, pieces in enumerate(batches):
        assert count_and_size(pieces)[0] == _FRAMES
        for _ in range(unread):
            replies.readline()
        for place, frame in enumerate(data_frames(pieces, 0)):
            # Stored as a gRPC message, so that the relay need not touch it.
            message, key = [proto.frame_prefix(sum(map(len, frame))), *frame], _key(number, place)
            head = b"*3\r\n$3\r\nSET\r\n$2\r\n%s\r\n$%d\r\n" % (key, sum(map(len, message)))
            write_all([head, *message, b"\r\n"], link.sendmsg)
        link.sendall(b"RPUSH made 1\r\nBLPOP room 0\r\n")
        unread = _FRAMES + 1 + 5


def _key(batch: int, frame: int) -> bytes:
    return b"%d%d" % (batch % _BATCHES, frame)


def _messages(port: int) -> Iterator[bytes]:
    link, replies = _connect(port)
    commands = (
        (b"" if place else b"BLPOP made 0\r\n")
        + b"GET %s\r\n" % _key(number, place)
        + (b"RPUSH room 1\r\n" if place == _FRAMES - 1 else b"")
        for number in itertools.count()
        for place in range(_FRAMES)
    )
    link.sendall(b"".join(itertools.islice(commands, _COMMANDS_AHEAD - 1)))
    for command in commands:
        link.sendall(command)
        while not (line := replies.readline()).startswith(b"$") or int(line[1:]) <= len("made"):
            pass
        yield replies.read(int(line[1:]))


def forward(redis_port: int, port: int) -> None:
    async def stream(_: bytes, context: Any) -> None:
        for message in _messages(redis_port):
            await context.write(message)

    async def serve() -> None:
        server, methods = (
            grpc.aio.server(),
            {"Stream": grpc.unary_stream_rpc_method_handler(stream)},
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(proto.SERVICE, methods)]
        )
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        print("listening")
        await server.wait_for_termination()

    uvloop.run(serve())
