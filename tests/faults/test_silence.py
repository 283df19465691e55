"""What falls silent is not waited for: streams get rivals, and a gateway goes on without Redis."""

import collections
import signal
import socket
import sys

import psutil
import pytest

from batchwell import _connection, _feed, _race
from batchwell._gateways import Gateway
from batchwell._race import Attempt, Race
from batchwell.wire.errors import Timeout, Unavailable
from batchwell_service.broker.redis.address import with_patience
from batchwell_service.broker.redis.failures import RedisSilent
from batchwell_service.broker.redis.link import RedisLink
from batchwell_service.broker.redis.upload import Uploader
from batchwell_service.broker.task import Task
from batchwell_service.gateway.core import STALL_SECONDS
from batchwell_service.gateway.lateness import Lateness
from tests.harness import processes
from tests.harness.batches import digests
from tests.harness.processes import wait_until
from tests.harness.proxy import Proxy

TASK = Task("queue", "{}", 0, 0, [0], [0], [True])


@pytest.fixture(scope="module")
def gateway(module_fleet, file):
    return module_fleet.gateway(file)


@pytest.fixture
def only_rivals(monkeypatch):
    """No silent stream is ever given up, and addresses are tried in their order."""
    monkeypatch.setattr(_connection.Connection, "patience", 3600)
    monkeypatch.setattr(_connection, "preferences", lambda _, gateways: gateways)
    monkeypatch.setattr(_race, "SUSPICION_SECONDS", 0.25)


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_a_chain_of_silent_connections(gateway, connect, expected, only_rivals, scheme):
    with Proxy(getattr(gateway, f"{scheme}_port")) as proxy:
        loader = connect(f"{scheme}://127.0.0.1:{proxy.port}", prefetch=0)
        batches, seen = iter(loader), []
        for _ in range(3):
            proxy.arm("silence", 1_500_000)
            while not proxy.struck.is_set():
                seen += digests(batches, 1)
        assert seen + digests(batches) == expected[:30]


@pytest.mark.parametrize("rival", ["silent", "refused"])
def test_a_false_suspicion_costs_nothing(
    gateway, connect, gate, expected, in_background, only_rivals, caplog, rival
):
    caplog.set_level("INFO", "batchwell")
    with Proxy(gateway.grpc_port) as proxy, socket.create_server(("127.0.0.1", 0)) as other:
        first = f"grpc://127.0.0.1:{proxy.port}"
        loader = connect([first, f"http://127.0.0.1:{other.getsockname()[1]}"], options=gate.at(0))
        trainer = in_background(digests, loader, 1)
        wait_until(lambda: gate.entered)
        gateway.signal_group(signal.SIGSTOP)
        try:
            other.settimeout(60)
            link, _ = other.accept()
            if rival == "refused":  # an error that ends a loader, if it has no other stream
                link.recv(1 << 16)
                link.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
                wait_until(lambda: not link.recv(1 << 16))
            gate.open()
        finally:
            gateway.signal_group(signal.SIGCONT)
        with link:
            assert trainer.result() == expected[:1]
        assert loader._session.connection.gateway.address == first
        assert "opening the stream again" not in caplog.text


def test_batches_come_once_and_in_order_whoever_wins(
    gateway, connect, expected, monkeypatch, caplog
):
    caplog.set_level("INFO", "batchwell")
    monkeypatch.setattr(_feed, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(Race, "suspicion", property(lambda race: 0.001 * 8**race._rivals))
    with connect([gateway.grpc, gateway.http]) as loader:
        assert digests(loader) + digests(loader) == expected[:60]
    assert caplog.text.count("opening a second stream") >= 5
    wait_until(lambda: not gateway.status()["streams"])


def test_a_stuck_gateway_gets_a_rival_and_a_busy_one_does_not(
    gateway, fleet, file, connect, gate, expected, in_background, monkeypatch
):
    monkeypatch.setattr(_connection, "preferences", lambda _, gateways: gateways)
    monkeypatch.setattr(_connection, "LOOK_SECONDS", 1e6)
    empty = fleet.gateway(file, fleet.redis().url)
    loader = connect([empty.grpc, gateway.grpc, gateway.http], options=gate.at(0))
    trainer = in_background(digests, loader, 1)
    wait_until(lambda: gate.entered)
    (feed,) = loader._session._feeds
    wait_until(lambda: feed._race.attempts[-1].signs > 5)  # twice what a stuck one is given
    assert [attempt.is_stuck for attempt in feed._race.attempts] == [True, False]
    gate.open()
    assert trainer.result() == expected[:1]
    wait_until(lambda: not empty.status()["streams"])


@pytest.mark.parametrize(("gateways", "streams"), [(1, 1), (2, 2), (80, 3)])
def test_a_fault_of_the_whole_service_brings_few_streams(gateways, streams):
    race = Race(8, gateways)
    for _ in range(1000):
        if not race.attempts or race.tick(0.25, patience=5):
            race.attempts.append(Attempt(Gateway("grpc://gateway"), is_stuck=True))
        for attempt in race.attempts:
            attempt.signs += 1
    assert len(race.attempts) == streams


def rivals_at(race, seconds, is_answered):
    """When each is opened, if no stream gets further than its step's header."""
    race.attempts, times = race.attempts or [Attempt(Gateway("grpc://gateway"))], []
    for tick in range(1, 4 * seconds + 1):
        if is_answered:
            race.heard(0)
        if race.tick(0.25, patience=3600):
            race.attempts.append(Attempt(Gateway("grpc://gateway")))
            times.append(tick / 4)
    return times


@pytest.mark.parametrize(
    ("ranks", "is_answered", "times"),
    [
        (8, True, [1, 2, 3, 4, 6, 10, 18]),
        (8, False, [1, 3, 7, 15]),
        (100, False, [5, 15]),
        (999, False, []),
    ],
)
def test_rivals_become_rare_where_they_would_add_to_the_load(ranks, is_answered, times):
    assert rivals_at(Race(ranks, 1), 30, is_answered) == times


def test_a_slow_link_is_not_suspected_for_long():
    race, counts = Race(1, 1), []
    for _ in range(4):
        counts.append(len(rivals_at(race, 2, is_answered=True)))
        race.win(race.attempts[0])
        race.attempts[0].is_listening = True
    assert counts == [2, 2, 0, 0]


def test_rivals_do_not_share_a_slow_link_for_a_whole_batch():
    race, frames_a_tick, parts = Race(1, 1), 0.075, collections.Counter()
    race.attempts.append(first := Attempt(Gateway("grpc://gateway"), frames=1))
    ticks_alone = 20 / frames_a_tick
    for _ in range(int(1.1 * ticks_alone)):
        for attempt in race.attempts:
            parts[attempt] += frames_a_tick / len(race.attempts)
            attempt.signs = attempt.frames = 1 + int(parts[attempt])
            race.heard(0)
        if race.tick(0.125, patience=5):
            race.attempts.append(Attempt(Gateway("grpc://gateway")))
    assert race.attempts == [first] and parts[first] >= 20 and len(parts) > 1


def test_a_slow_stream_does_not_end_a_rival_that_is_ahead():
    race = Race(1, 1)
    race.attempts += [Attempt(Gateway("grpc://gateway"), frames=it, signs=1) for it in (2, 3, 1)]
    race.attempts[0].silence = 2
    race.tick(0.125, patience=5)
    assert [attempt.frames for attempt in race.attempts] == [2, 3]


def test_a_gateway_that_says_it_waits_gets_no_rival():
    race = Race(1, 1)
    race.attempts.append(attempt := Attempt(Gateway("grpc://gateway")))
    for tick in range(1000):
        attempt.signs += tick % 4 == 0
        assert not race.tick(0.125, patience=5)


def test_the_gateway_that_failed_longest_ago_is_tried_first(only_rivals):
    addresses = [f"http://127.0.0.1:{port}" for port in (1, 2, 3)]  # nothing is sent
    connection, tried = _connection.Connection(addresses, "toy", None, None, 30), []
    for address in addresses[::-1]:
        connection.move_to(Gateway(address))
        connection.failed(connection.gateway, Unavailable())
    for _ in addresses:
        tried.append(connection.gateway.address)
        connection.failed(connection.gateway, Unavailable())
    connection.close()
    assert tried == addresses[::-1]


IMPATIENT = """
from batchwell_service.__main__ import main
from batchwell_service.gateway import http_protocol
http_protocol.UNREAD_SECONDS = 0.5
main()
"""


def test_a_connection_that_is_never_read_is_closed(fleet, file, monkeypatch):
    monkeypatch.setattr(processes, "BATCHWELL", [sys.executable, "-c", IMPATIENT])
    gateway = fleet.gateway(file)
    request = {"pipeline": "toy", "batch_size": 4}
    with gateway.client.stream("POST", "/v1/stream", json=request) as response:
        own = response.extensions["network_stream"].get_extra_info("client_addr")
        connections = psutil.Process(gateway.pid).net_connections
        wait_until(lambda: all(each.raddr != own for each in connections()), seconds=25)
    assert not gateway.status()["streams"] and "Traceback" not in gateway.log


@pytest.mark.parametrize(("ending", "seconds"), [("", 1), ("/2?", 1), ("?socket_timeout=7", 7)])
def test_a_urls_own_patience_counts(ending, seconds):
    link = RedisLink(with_patience(f"redis://:pass?word@127.0.0.1:1{ending}", 1))
    assert link.pool_of("key").connection_kwargs["socket_timeout"] == seconds


def test_an_upload_to_a_frozen_redis_is_tried_once(fleet):
    redis, tries = fleet.redis(), []
    uploader = Uploader(RedisLink(with_patience(redis.url, 0.2)))
    redis.signal_group(signal.SIGSTOP)
    with pytest.raises(RedisSilent, match="down or unreachable"):
        uploader.put(TASK, "0", lambda: tries.append(1) or [[b"frame"]])
    assert len(tries) == 1


def test_second_attempts_in_vain_put_off_the_next_but_do_not_end_them():
    lateness = Lateness()
    for seconds, doubled in [(0.1, 0), (0.1, 0), (2, 1.5)]:
        lateness.count(TASK, seconds, doubled)
    assert [lateness.is_late(TASK, seconds) for seconds in (1, 2)] == [False, True]


def test_a_timeout_names_the_gateway_that_fell_silent(gateway, connect, only_rivals):
    loader = connect(gateway.grpc)
    len(loader)
    loader._session.connection.timeout = 1
    gateway.signal_group(signal.SIGSTOP)
    try:
        with pytest.raises(Timeout, match=f"{gateway.grpc} is silent"):
            next(iter(loader))
    finally:
        gateway.signal_group(signal.SIGCONT)


def test_a_stream_ends_with_its_trainer_though_frames_are_unsent(fleet, file):
    gateway, body = fleet.gateway(file), b'{"pipeline": "toy", "batch_size": 60}'
    head = b"POST /v1/stream HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", gateway.http_port)) as trainer:
        trainer.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        wait_until(lambda: len(trainer.recv(1 << 15, socket.MSG_PEEK)) == 1 << 15)
        assert gateway.status()["streams"]
        trainer.shutdown(socket.SHUT_WR)
        wait_until(lambda: not gateway.status()["streams"], seconds=STALL_SECONDS / 2)
