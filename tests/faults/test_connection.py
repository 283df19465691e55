"""Gateways die, connections break, trainers pause. The trainer sees the undisturbed bytes."""

import gc
import signal
import weakref

import pytest

import batchwell
from batchwell import _connection, _feed
from batchwell._feed import Feed
from tests.harness.batches import digests
from tests.harness.processes import free_port, wait_until
from tests.harness.proxy import Proxy
from tests.harness.toy import toy_entry, write_pipelines

INSIDE_A_FRAME = 5_500_000


@pytest.fixture(scope="module")
def service(module_fleet, file):
    redis = module_fleet.redis()
    module_fleet.worker(file, redis.url, wait=False)
    return redis, module_fleet.gateway(file, redis.url)


def through(proxy, transport):
    return f"{transport}://127.0.0.1:{proxy.port}"


@pytest.mark.parametrize("transport", ["grpc", "http"])
@pytest.mark.parametrize("fault", ["cut", "silence", "damage", "gateway killed"])
def test_a_fault_in_mid_frame(service, connect, expected, transport, fault):
    gateway = service[1]
    with Proxy(getattr(gateway, f"{transport}_port")) as proxy:
        proxy.arm(gateway.restart if fault == "gateway killed" else fault, INSIDE_A_FRAME)
        assert digests(connect(through(proxy, transport), timeout=20), 8) == expected[:8]
        assert proxy.struck.is_set() and proxy.connections >= 3  # describe, stream, stream


def test_the_client_moves_on_among_several_addresses(
    service, fleet, file, connect, expected, monkeypatch
):
    redis, last = service
    gateways = [fleet.gateway(file, redis.url, wait=False) for _ in range(3)]
    first, second, third = (gateway.ready() for gateway in gateways)
    addresses = [f"grpc://127.0.0.1:{free_port()}", first.grpc, second.http, third.grpc, last.http]
    monkeypatch.setattr(_connection, "preferences", lambda _, gateways: gateways)
    loader, received = connect(addresses), []
    for gateway, number in zip(
        gateways, (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM), strict=True
    ):
        batches = iter(loader)
        received += digests(batches, 2)
        assert gateway.status()["streams"]
        gateway.signal_group(number)
        received += digests(batches)
    assert received == expected[:90]


def test_a_gateway_that_stays_away_is_named(fleet, file, connect):
    gateway = fleet.gateway(file)
    batches = iter(connect(gateway.grpc, timeout=8))
    next(batches)
    gateway.kill()
    with pytest.raises(batchwell.Error, match=f"in 8 s: no gateway answers at {gateway.grpc}"):
        digests(batches)


def test_a_restart_keeps_the_versions_of_its_cache_folder(fleet, tmp_path, connect, expected):
    entry = toy_entry(120, size=500_000)
    gateway = fleet.gateway(write_pipelines(tmp_path, toy=entry, edited=entry))
    unchanged, edited = (iter(connect(gateway.grpc, name)) for name in ("toy", "edited"))
    received = digests(unchanged, 2)
    first = digests(edited, 1)
    write_pipelines(tmp_path, toy=entry, edited=toy_entry(120, size=8))
    gateway.restart()
    assert received + digests(unchanged) == expected[:30]
    assert first + digests(edited, 9) == expected[:10]
    gateway.variables["BATCHWELL_CACHE_DIR"] = str(tmp_path / "empty")
    gateway.restart()
    with pytest.raises(batchwell.Error, match="'edited' has changed since this loader began"):
        digests(edited)


def test_a_pause_past_every_expiry_holds_nothing_and_loses_nothing(
    service, connect, expected, monkeypatch
):
    redis, gateway = service
    monkeypatch.setattr(_feed, "PARK_SECONDS", 0.3)
    passes = [iter(connect(address, timeout=12)) for address in (gateway.grpc, gateway.http)]
    received = [digests(batches, 3) for batches in passes]
    wait_until(lambda: not gateway.status()["streams"] and not gateway.status()["held_bytes"])
    redis.client.flushall()  # whatever was left has now expired too
    assert [a + digests(b) for a, b in zip(received, passes, strict=True)] == [expected[:30]] * 2


def test_a_loader_that_has_failed_over_is_freed_without_the_collector(fleet, file, expected):
    gateways = [fleet.gateway(file, wait=False) for _ in range(2)]
    gc.disable()
    try:
        addresses = [gateway.ready().grpc for gateway in gateways]
        with batchwell.Loader(addresses, "toy", 4, shuffle=False) as loader:
            batches = iter(loader)
            seen = digests(batches, 1)
            next(gateway for gateway in gateways if gateway.status()["streams"]).kill()
            assert seen + digests(batches) == expected[:30]
            feeds = [weakref.ref(it) for it in gc.get_objects() if type(it) is Feed]
            feeds = [it for it in feeds if it().connection.gateway.address in addresses]
        del loader, batches
        assert feeds
        wait_until(lambda: not any(feed() for feed in feeds), "its buffers to be freed", 10)
    finally:
        gc.enable()
