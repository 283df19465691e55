"""Reading a stream's frames ahead, from a real Redis."""

import asyncio
import gc

from batchwell.wire.frames import MAX_FRAME, data_frames, parse_frame
from batchwell_service.broker.redis.broker import RedisBroker
from batchwell_service.broker.redis.link import RedisLink
from batchwell_service.broker.redis.upload import Uploader
from batchwell_service.broker.task import Manifest, Task
from batchwell_service.gateway.reader import FrameReader
from benchmarks.slow_link import slow_link
from tests.harness.processes import free_port

TASK = Task("queue", "{}", 0, 0, [0], [0], [True])


def test_only_the_attempt_that_is_asked_for_is_handed_over(fleet):
    server = fleet.redis()
    for attempt in ("aa", "bb"):
        frames = data_frames([memoryview(attempt.encode())], TASK.tag)
        Uploader(RedisLink(server.url)).put_in_bulk(TASK, attempt, frames)

    async def read_after(ahead, asked):
        broker = RedisBroker(server.url, 30)
        reader = FrameReader(broker)
        await reader.begin(TASK, Manifest(ahead, 1, 0), 0)
        server.client.delete(*server.client.keys(f"*:{ahead}:0"))
        frames = await reader.read(TASK, Manifest(asked, 1, 0), 0)
        await broker.close()
        return [bytes(parse_frame(frame).payload) for frame in frames]

    assert asyncio.run(read_after("aa", "bb")) == [b"bb"]
    assert asyncio.run(read_after("bb", "bb")) == [b"bb"]


def test_a_failed_read_that_nobody_wants_is_not_logged(caplog):
    async def fail_and_drop():
        broker = RedisBroker(f"redis://127.0.0.1:{free_port()}", 30)
        reader = FrameReader(broker)
        await asyncio.wait([reader.begin(TASK, Manifest("aa", 1, 0), 0)])
        reader.drop()
        await broker.close()

    asyncio.run(fail_and_drop())
    gc.collect()
    assert "never retrieved" not in caplog.text


def test_more_frames_are_read_at_once_from_a_distant_redis(fleet):
    server, manifest = fleet.redis(), Manifest("aa", 11, 0)
    frames = data_frames([memoryview(bytes(10 * MAX_FRAME))], TASK.tag)
    Uploader(RedisLink(server.url)).put_in_bulk(TASK, "aa", frames)

    async def numbers(broker, first):
        await broker.survey()
        return [parse_frame(frame).number for frame in await broker.read(TASK, manifest, first)]

    async def read_from_both(far, near):
        assert await numbers(far, 1) == list(range(1, 9))
        assert await numbers(far, 8) == [8, 9, 10]
        server.client.delete(*server.client.keys("*:aa:5"))
        assert await numbers(far, 0) == list(range(5))
        async with asyncio.timeout(20):
            while await numbers(near, 0) != [0, 1]:  # until one answer has come promptly
                pass
        await far.close()
        await near.close()

    distant = f"redis://127.0.0.1:{slow_link(fleet, server.port, 10)}"
    asyncio.run(read_from_both(RedisBroker(distant, 30), RedisBroker(server.url, 30)))
