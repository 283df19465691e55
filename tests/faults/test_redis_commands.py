"""The connections to Redis that an event loop drives."""

import asyncio
import contextlib
import os
import signal
import time

import pytest

from batchwell.wire.errors import Unavailable
from batchwell.wire.frames import MAX_FRAME
from batchwell_service.broker.base import BrokerFull
from batchwell_service.broker.redis.commands import Command, Commands, script
from batchwell_service.broker.redis.link import RedisLink
from batchwell_service.broker.redis.store import FrameStore
from batchwell_service.broker.redis.upload import Uploader
from batchwell_service.broker.task import Task
from tests.harness.processes import wait_until
from tests.harness.tls_redis import redis_with_tls


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def open_commands():
    with contextlib.ExitStack() as stack:
        yield lambda url: stack.enter_context(contextlib.closing(Commands(url)))


def in_parts(value):
    """More than one call to the kernel takes."""
    return [value[at : at + 700] for at in range(0, len(value), 700)]


def command(*words):
    return Command(words[1], words)


@pytest.mark.parametrize("ending", ["", "/3", "?protocol=3"])
def test_every_kind_of_reply(fleet, run, open_commands, ending):
    redis, large = open_commands(fleet.redis(password="s3cret").url + ending), os.urandom(9_000_000)
    commands = [
        command("SET", "large", large),
        command("GET", "none"),
        script("return {-1, '', {ARGV[1], {}}, false}", ["key"], "a\r\nb"),
        command("GET", "large"),
        command("BLPOP", "none", "0.01"),
    ]
    assert run(redis.run_all(commands)) == [
        b"OK",
        None,
        [-1, b"", [b"a\r\nb", []], None],
        large,
        None,
    ]
    with redis.link.client() as client:
        assert client.strlen("large") == len(large)


def test_frames_move_in_bulk(fleet, run, open_commands):
    """An uploader hides a failure of this path, by going the slow way."""
    url, task = fleet.redis().url, Task("queue", "{}", 0, 0, [0], [0], [True])
    values = [os.urandom(size) for size in (MAX_FRAME, 1, 4085, 70_000)]
    Uploader(RedisLink(url)).put_in_bulk(task, "ab", map(in_parts, values))
    assert run(FrameStore(open_commands(url)).get(task, "ab", range(5))) == [*values, None]


def test_no_reply_reaches_a_later_command(fleet, run, open_commands):
    server = fleet.redis()
    redis = open_commands(server.url)
    server.client.mset({"a": "first", "b": "second"})
    with pytest.raises(Unavailable, match="WRONGTYPE"):
        run(redis.run_all([command("LLEN", "a"), command("GET", "a")]))
    assert run(redis.run(command("GET", "b"))) == b"second"
    with pytest.raises(TimeoutError):
        run(asyncio.wait_for(redis.run(command("BLPOP", "list", 0)), 0.1))
    server.client.rpush("list", "late")
    assert run(redis.run(command("GET", "b"))) == b"second"


def test_restarted_full_and_frozen(fleet, run, open_commands):
    server = fleet.redis()
    redis, setting = open_commands(f"{server.url}?socket_timeout=2"), command("SET", "a", 1)

    async def several():
        return await asyncio.gather(*(redis.run(setting) for _ in range(5)))

    assert run(several()) == [b"OK"] * 5
    server.restart()
    assert run(several()) == [b"OK"] * 5
    server.signal_group(signal.SIGSTOP)
    with pytest.raises(Unavailable, match="does not answer"):
        run(redis.run(setting))
    server.signal_group(signal.SIGCONT)
    wait_until(lambda: server.client.connection_pool.disconnect() or server.client.ping())
    server.client.config_set("maxmemory", 1)
    with pytest.raises(BrokerFull):
        run(redis.run(setting))


def test_a_tls_connection_that_died_idle_is_replaced(fleet, run, open_commands):
    server, url = redis_with_tls(fleet)
    redis, value = open_commands(url), os.urandom(MAX_FRAME)
    for _ in range(2):
        replies = run(redis.run_all([command("SET", "a", value), command("GET", "a")]))
        assert replies == [b"OK", value]
        assert server.client.client_kill_filter(_type="normal", skipme=True)


POPS = """
import sys, uvloop
from batchwell_service.broker.redis.commands import Command, Commands

print(uvloop.run(Commands(sys.argv[1]).run(Command("list", ("BLPOP", "list", 0)))))
"""


def test_a_suspended_process_does_not_blame_redis(fleet):
    server = fleet.redis()
    process = fleet.script(POPS, f"{server.url}?socket_timeout=4")
    wait_until(lambda: server.client.info("clients")["blocked_clients"])
    process.signal_group(signal.SIGSTOP)
    time.sleep(4.1)
    server.client.rpush("list", "in time")
    process.signal_group(signal.SIGCONT)
    assert process.popen.wait(60) == 0 and "in time" in process.log


def test_a_key_is_followed_to_another_shard(fleet, run, open_commands):
    cluster = fleet.cluster()
    redis, old = open_commands(cluster.url), cluster.master_of("key")
    for _ in range(2):  # the first finds the servers
        assert run(redis.run(command("GET", "key"))) is None
    new = next(master for master in cluster.masters if master is not old)
    slot = old.client.execute_command("CLUSTER", "KEYSLOT", "key")
    name = new.client.execute_command("CLUSTER", "MYID")
    new.client.execute_command(
        "CLUSTER", "SETSLOT", slot, "IMPORTING", old.client.execute_command("CLUSTER", "MYID")
    )
    for master in sorted(cluster.masters, key=lambda each: each is not new):
        master.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", name)
    new.client.set("key", "moved")
    assert run(redis.run_all([command("GET", "key")] * 2)) == [b"moved"] * 2
    assert redis.link.server_of("key").endswith(f":{new.port}")
