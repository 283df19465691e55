"""Sharing, fairness and the byte budget."""

import dataclasses
import signal
import threading

import grpc
import pytest

from batchwell import Loader, _feed
from batchwell.wire import proto
from batchwell.wire.frames import parse_frame, unpack_map
from batchwell.wire.messages import Request
from batchwell_service.broker.redis.keys import PREFIX
from tests.harness.batches import digests, open_pipeline, undisturbed
from tests.harness.processes import wait_until

BUDGET = 32 << 20
_STORED_BYTES = """
local total = 0
for _, key in ipairs(redis.call('KEYS', ARGV[1])) do total = total + redis.call('STRLEN', key) end
return total
"""
_TRAINER = """
import sys
from batchwell import Loader
from tests.harness.batches import digest
with Loader(sys.argv[1], "toy", 4, shuffle=False, options={"gate": "paused"}) as loader:
    for number, batch in enumerate(loader.forever()):
        print("batch", digest(batch))
        if number == 1:
            import os, signal
            os.kill(os.getpid(), signal.SIGSTOP)
        if number == 59:
            break
"""


@pytest.fixture(scope="module")
def service(module_fleet, file):
    redis = module_fleet.redis()
    worker = module_fleet.worker(file, redis.url, 4, wait=False)
    gateways = [
        module_fleet.gateway(file, redis.url, 0, "--budget", BUDGET, wait=False) for _ in range(2)
    ]
    worker.ready()
    return redis, *(gateway.ready() for gateway in gateways)


def batches_made(gateway):
    return gateway.status()["workers"][0]["batches"]


def task_keys(redis):
    return [
        key for key in redis.client.keys("*") if not key.startswith(f"{PREFIX}:{{tasks}}".encode())
    ]


def await_quiet(redis, *gateways):
    """Returns when the workers' report has caught up with all that they have done."""
    wait_until(lambda: not any(g.status()["held_bytes"] or g.status()["streams"] for g in gateways))
    wait_until(lambda: not task_keys(redis) and not gateways[0].status()["workers"][0]["busy"])


def test_four_jobs_on_two_gateways_cost_about_as_much_as_one(service, file, in_background):
    redis, *gateways = service
    options, ready = {"size": 1000, "sleep": 0.01}, threading.Barrier(4)

    def job(address):
        with Loader(address, "toy", 4, options=options) as loader:
            len(loader)
            ready.wait()
            return digests(loader.forever(), 90)

    jobs = [in_background(job, address) for g in gateways for address in (g.grpc, g.http)]
    expected = digests(undisturbed(file, "toy", 4, epochs=3, options={"size": 1000}))
    assert [each.result() for each in jobs] == [expected] * 4
    await_quiet(redis, *gateways)
    assert 90 <= batches_made(gateways[0]) <= 1.3 * 90


def test_64_streams_stay_within_the_budget_and_leave_nothing(
    service, file, in_background, monkeypatch
):
    redis, gateway, _ = service
    options, opened, go_on = {"size": 100_000}, [], threading.Event()
    monkeypatch.setattr(_feed, "PARK_SECONDS", 600)

    def job(seed):
        with Loader(gateway.grpc, "toy", 4, seed=seed, options=options) as loader:
            batches = iter(loader)
            first = digests(batches, 1)
            opened.append(seed)
            go_on.wait()
            return first + digests(batches, 5)

    jobs, peak = [in_background(job, seed) for seed in range(64)], 0

    def stored():
        nonlocal peak
        peak = max(peak, redis.client.eval(_STORED_BYTES, 0, f"{PREFIX}:{{*}}:*:[0-9]"))
        return peak

    often = {"seconds": 180, "longest_pause": 0.02}  # so that no peak is missed
    try:  # the paused streams want more than the budget holds
        wait_until(lambda: stored() > 0.8 * BUDGET and len(opened) == 64, **often)
    finally:
        go_on.set()
    wait_until(lambda: stored() and all(each.done() for each in jobs), **often)
    toy = open_pipeline(file, "toy")
    for seed, each in enumerate(jobs):
        assert each.result() == digests(undisturbed(toy, "toy", 4, seed=seed, options=options), 6)
    assert peak <= BUDGET
    await_quiet(redis, gateway)
    streams = [key for key in redis.client.keys("*") if redis.client.type(key) == b"stream"]
    assert {redis.client.xlen(key) for key in streams} == {0}


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_a_frozen_trainer_neither_starves_others_nor_grows_memory(
    service, fleet, connect, expected, preload, transport
):
    preload()
    _, gateway, _ = service
    frozen = fleet.script(_TRAINER, getattr(gateway, transport))
    frozen.await_log(f"batch {expected[1]}")
    loader = connect(gateway.grpc)
    for epoch in range(2):
        assert digests(loader) == expected[30 * epoch :][:30]
        assert gateway.status()["held_bytes"] <= BUDGET
    loader.close()
    (stream,) = wait_until(lambda: len(s := gateway.status()["streams"]) == 1 and s)
    assert stream["epoch"] == 0  # it was sent only what its buffers hold
    frozen.signal_group(signal.SIGCONT)
    assert frozen.popen.wait() == 0
    assert frozen.log.split()[1::2] == expected[:60]


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_workers_make_few_small_batches_for_a_paused_trainer(service, connect, transport):
    gateway = service[1]
    wait_until(lambda: not gateway.status()["streams"])
    batches = iter(connect(getattr(gateway, transport), options={"size": 8}))
    next(batches)
    wait_until(lambda: gateway.status()["streams"][0]["position"] >= 8 * 4)
    assert len(digests(connect(gateway.grpc, options={"size": 16}))) == 30  # meanwhile
    assert {"epoch": 0, "position": 8 * 4} in [
        {key: stream[key] for key in ("epoch", "position")}
        for stream in gateway.status()["streams"]
    ]


def test_a_vanished_trainer_is_forgotten(service, fleet, expected, preload):
    preload()
    redis, gateway, _ = service
    trainer = fleet.script(_TRAINER, gateway.grpc)
    trainer.await_log(f"batch {expected[1]}")
    trainer.kill()
    await_quiet(redis, gateway)
    assert gateway.metric("streams") == 0


def test_one_stream_keeps_all_workers_busy_across_the_end_of_an_epoch(service, gate, in_background):
    _, gateway, _ = service
    # Each epoch is one quick batch and one that waits, so four waiting workers span four epochs.
    options = gate.at(1) | {"size": 8}
    with Loader(gateway.grpc, "toy", 1, shuffle=False, subset=2, options=options) as loader:
        trainer = in_background(digests, loader)
        wait_until(lambda: len(set(gate.entered)) == 4)
        gate.open()
        assert len(trainer.result()) == 2


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_a_crowded_gateway_is_quiet_only_towards_those_who_bear_it(
    service, connect, gate, expected, in_background, scheme, caplog
):
    _, gateway, _ = service
    crowd = Request("toy", 1, options=gate.at(0), shuffle=False)
    with grpc.insecure_channel(f"127.0.0.1:{gateway.grpc_port}") as channel:
        call = channel.unary_stream(f"/{proto.SERVICE}/Stream")
        streams = [call(proto.pack_request(crowd)) for _ in range(200)]
        wait_until(lambda: len(gateway.status()["streams"]) >= 200)
        caplog.set_level("INFO", "batchwell")
        loader = connect(getattr(gateway, scheme), options=gate.at(0), timeout=13)  # bears 3.25 s
        trainer = in_background(digests, loader, 1)
        patient = call(proto.pack_request(dataclasses.replace(crowd, bears_quiet=True)))

        def next_quiet(stream):
            return unpack_map(parse_frame(proto.unpack_frame(next(stream))).payload)["quiet"]

        assert next_quiet(streams[0]) == 0
        assert [next_quiet(patient), next_quiet(patient)] == [4, 4]
        gate.open()
        assert trainer.result() == expected[:1]
    assert "opening the stream again" not in caplog.text
