"""Gateways with workers of their own: frames pass through Redis only where they have to."""

import asyncio
import json
import os
import signal

import pytest

from batchwell_service.broker.base import Pending
from batchwell_service.broker.local_first import LocalFirstBroker
from batchwell_service.broker.redis.broker import RedisBroker
from batchwell_service.broker.redis.keys import roster_keys
from batchwell_service.broker.task import Failure, Manifest, Task
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.worker.pool import Pool
from batchwell_service.worker.runner import Runner
from tests.harness.batches import digests, open_pipeline
from tests.harness.processes import wait_until
from tests.harness.redis_users import denials, rules_in_the_manual, set_user

BATCH_BYTES = 2_000_000


@pytest.fixture(scope="module")
def service(module_fleet, file):
    redis = module_fleet.redis()
    url = set_user(redis, *rules_in_the_manual())
    gateways = [module_fleet.gateway(file, url, 1, wait=False) for _ in range(2)]
    yield redis, url, *(gateway.ready() for gateway in gateways)
    assert denials(redis) == []


def await_workers(gateway, count):
    wait_until(lambda: [len(w["pids"]) for w in gateway.status()["workers"]] == [1] * count)


def batches_stored(redis):
    return redis.client.info("stats")["total_net_input_bytes"] / BATCH_BYTES


def pids_of(*machines):
    return {child.pid for machine in machines for child in machine.children()}


def test_a_lone_machine_sends_no_frame_to_redis_and_works_without_it(
    fleet, file, connect, expected
):
    redis = fleet.redis()
    gateway = fleet.gateway(file, redis.url, 1)
    loader = connect(gateway.grpc)
    assert digests(loader) == expected[:30]
    assert batches_stored(redis) < 1
    redis.kill()
    assert digests(loader) == expected[30:60]
    wait_until(lambda: gateway.status()["broker"]["problem"])
    assert gateway.get("/readyz").status_code == 200
    redis.start().ready()
    wait_until(lambda: not gateway.status()["broker"]["problem"])
    assert digests(loader) == expected[60:90]
    loader.close()
    wait_until(lambda: not gateway.status()["held_bytes"] and not redis.client.keys("*:maker"))


def test_an_idle_machine_takes_work_from_a_busy_one(
    service, connect, gate, expected, in_background
):
    _, _, busy, idle = service
    await_workers(busy, 2)
    options = {"faults": {"41": "gate", "49": "gate"}, "gate": str(gate.path)}
    trainer = in_background(digests, connect(busy.grpc, options=options))
    wait_until(lambda: set(gate.entered) == pids_of(busy, idle))
    gate.open()
    assert trainer.result() == expected[:30]


def test_a_machine_takes_back_what_it_offered_in_vain(
    fleet, file, connect, gate, expected, in_background
):
    redis = fleet.redis()
    worker = fleet.worker(file, redis.url, wait=False)
    gateway = fleet.gateway(file, redis.url, 1)
    await_workers(gateway, 2)
    (entry,) = [it for it in gateway.status()["workers"] if pids_of(worker) & {*it["pids"]}]
    entries, seen = roster_keys("workers")
    report = redis.client.hget(entries, entry["id"])
    worker.kill()
    redis.client.hset(entries, entry["id"], report)  # it stays listed, but takes nothing
    redis.client.zadd(seen, {entry["id"]: 2**50})
    await_workers(gateway, 2)
    trainer = in_background(digests, connect(gateway.grpc, options=gate.at(41)))
    wait_until(lambda: gate.entered and any(map(redis.client.xlen, redis.client.keys("*:spare"))))
    gate.open()
    assert trainer.result() == expected[:30]
    assert batches_stored(redis) < 1


def test_a_batch_made_on_one_machine_serves_another(service, connect, gate, expected):
    redis, _, first, second = service
    gate.open()
    await_workers(first, 2)
    settings = {"options": gate.at(1), "subset": 4}
    held = iter(connect(first.grpc, **settings))  # it stays open, so its batches linger
    assert digests(held, 1) == expected[:1]
    before = batches_stored(redis)
    assert digests(connect(second.http, **settings)) == expected[:1]
    assert gate.attempts == 1 and batches_stored(redis) - before > 0.9


def test_a_batch_that_does_not_fit_in_redis_is_made_on_each_machine(
    service, connect, expected, request
):
    redis, _, first, second = service
    await_workers(first, 2)
    settings = {"options": {"gate": "no room"}, "timeout": 20}
    held = iter(connect(first.grpc, **settings))
    assert digests(held, 1) == expected[:1]
    request.addfinalizer(lambda: redis.client.config_set("maxmemory", 0))
    redis.client.config_set("maxmemory", 1)
    assert digests(connect(second.grpc, **settings)) == expected[:30]


@pytest.mark.parametrize("obstacle", ["Redis is full", "it failed elsewhere"])
def test_a_slow_machine_makes_what_no_other_can_deliver(fleet, file, obstacle):
    redis, pipeline = fleet.redis(), open_pipeline(file, "toy")
    tasks = [Task(pipeline.queue, "{}", 0, 0, [row], [row], [True]) for row in range(3)]

    async def scenario():
        runner = Runner(Pool(Catalog.of(pipeline), 1, redis.url))
        broker = LocalFirstBroker(runner, 1, RedisBroker(redis.url, 30))
        try:
            await runner.start()
            await broker.start(lambda _: None)
            runner.slowness = {pipeline.queue: 20.0}
            if obstacle == "Redis is full":
                redis.client.config_set("maxmemory", 1)
                await broker.survey()
            else:
                assert await broker.want(tasks) == [Pending.QUEUED] * 3 and not broker.has_backlog
                for task in tasks:
                    await broker.discard(task, Failure("", "full", "this batch does not fit"))
            async with asyncio.timeout(20):
                while not all(isinstance(it, Manifest) for it in await broker.want(tasks)):
                    await asyncio.sleep(0.02)
        finally:
            await broker.close()
            await runner.close()

    asyncio.run(scenario())


def test_a_failure_is_shared_and_an_outage_holds_up_only_what_needs_redis(fleet, file):
    redis, pipeline = fleet.redis(), open_pipeline(file, "toy")
    failing = Task(pipeline.queue, json.dumps({"faults": {"1": "raise"}}), 0, 0, [1], [1], [True])
    foreign = Task("a queue that only others serve", "{}", 0, 0, [1], [1], [True])

    async def scenario():
        runner = Runner(Pool(Catalog.of(pipeline), 1, redis.url))
        maker = LocalFirstBroker(runner, 1, RedisBroker(redis.url, 30))
        other = RedisBroker(redis.url, 30)
        try:
            await runner.start()
            await maker.start(lambda _: None)
            async with asyncio.timeout(20):
                while True:
                    (own,), (shared,) = await maker.want([failing]), await other.want([failing])
                    if not isinstance(shared, Pending):
                        break
                    await asyncio.sleep(0.02)
            assert shared == own and "a bug in the recipe" in shared.message
            redis.kill()
            assert await maker.want([foreign, failing]) == [Pending.QUEUED, own]
        finally:
            for each in (other, maker, runner):
                await each.close()

    asyncio.run(scenario())


def test_the_machine_that_is_making_a_shared_batch_dies(
    service, fleet, file, connect, gate, expected, in_background
):
    _, url, survivor, _ = service
    doomed = fleet.gateway(file, url, 1)
    trainer = in_background(digests, connect([doomed.grpc], options=gate.at(1), timeout=3), 1)
    wait_until(lambda: gate.entered)
    waiting = in_background(digests, connect(survivor.grpc, options=gate.at(1)))
    wait_until(lambda: survivor.status()["streams"])
    doomed.kill()
    gate.open()
    assert waiting.result() == expected[:30]
    assert trainer.exception()


def test_a_machine_that_cannot_read_is_served_by_the_others(
    service, fleet, file, connect, expected
):
    gateway = fleet.gateway(file, service[1], 1, TOY_HAS_NO_DISK="1")
    options = {"faults": {str(row): "io_here" for row in range(120)}}
    assert digests(connect(gateway.grpc, options=options), 10) == expected[:10]


def test_a_gateway_without_workers_gets_a_share_of_busy_machines(
    fleet, file, connect, expected, in_background
):
    redis = fleet.redis()
    busy, bare = fleet.gateway(file, redis.url, 1), fleet.gateway(file, redis.url)
    greedy = connect(busy.grpc, options={"size": 8, "sleep": 0.01})
    endless = in_background(lambda: sum(1 for _ in greedy.forever()))
    wait_until(lambda: busy.status()["backlog"] > 2)
    assert digests(connect(bare.grpc), 10) == expected[:10]
    assert not endless.done()


def test_sigterm_ends_a_machine_in_the_middle_of_its_own_tasks(
    fleet, file, connect, gate, in_background
):
    gateway = fleet.gateway(file, fleet.redis().url, 1)
    options = {"faults": {"0": "gate"}, "gate": str(gate.path), "sleep": 0.05, "size": 8}
    gate.open()
    loader = connect(gateway.grpc, options=options, timeout=2)
    in_background(lambda: sum(1 for _ in loader.forever()))
    wait_until(lambda: gate.entered)
    os.kill(gateway.pid, signal.SIGTERM)
    assert gateway.popen.wait() == 0 and "Traceback" not in gateway.log
