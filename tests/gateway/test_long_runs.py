"""What a gateway holds must not grow with the versions, jobs and faults that it has seen."""

import asyncio
import contextlib
import gc
import time
import weakref

from batchwell.wire.messages import Request
from batchwell_service.broker.embedded import EmbeddedBroker
from batchwell_service.broker.local_first import LocalFirstBroker
from batchwell_service.broker.redis.broker import RedisBroker
from batchwell_service.broker.task import Failure, Task
from batchwell_service.gateway import cohorts
from batchwell_service.gateway.monitor import Monitor
from batchwell_service.gateway.tickets import Tickets
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.worker import pool
from batchwell_service.worker.runner import Runner
from tests.harness.batches import open_pipeline
from tests.harness.toy import toy_entry, write_pipelines


def catalog_in(folder):
    return Catalog.of(open_pipeline(write_pipelines(folder, toy=toy_entry()), "toy"))


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def running(folder):
    """A worker process, and a task for it."""
    runner = Runner(pool.Pool(catalog_in(folder), 1, None))
    try:
        await runner.start()
        yield runner, Task(next(iter(runner.pool.pipelines)), "{}", 0, 0, [0], [0], [True])
    finally:
        await runner.close()


def test_a_closed_version_is_freed_though_no_collection_is_due(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_RELEASE_SECONDS", 0)

    async def close_the_version():
        pool.Pool(catalog := catalog_in(tmp_path), 0, None)
        listing = catalog.listings["toy"]
        closed = weakref.ref(listing.newest)
        listing.replace_newest(None)
        listing.used.clear()
        catalog.close_idle()
        await until(lambda: not closed())

    gc.disable()
    try:
        asyncio.run(close_the_version())
    finally:
        gc.enable()


def test_jobs_that_began_long_ago_are_forgotten(monkeypatch):
    known = cohorts.Cohorts()

    def begin(seed):
        known.admit(Request("toy", 4, seed=seed, world_size=2, is_first=True, trainer="a"), "v")
        return len(known._jobs)

    assert list(map(begin, range(3))) == [1, 2, 3]
    later = time.monotonic() + cohorts._REMEMBERED_SECONDS + 1
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert begin(3) == 1


def test_a_broker_that_is_never_empty_forgets_its_idle_lanes(tmp_path):
    async def lanes_after_a_batch():
        async with running(tmp_path) as (runner, task):
            broker, done = EmbeddedBroker(runner, 1), []
            broker.open(done.append)
            await broker.want([task])
            await until(lambda: done)
            await broker.survey()
            broker.shut()
            return list(broker._running)

    assert asyncio.run(lanes_after_a_batch()) == []


def test_a_task_that_fails_elsewhere_as_its_stream_ends_is_not_made_here(tmp_path, fleet):
    url = fleet.redis().url

    async def kept_after_the_failure():
        async with running(tmp_path) as (runner, task):
            broker = LocalFirstBroker(runner, 1, RedisBroker(url, 30))
            tickets = Tickets(broker, 1 << 20, 0, Monitor())
            ticket = tickets.hold(task, 0, None)
            tickets._update(ticket, Failure("", "unavailable", "the disk is away"))
            tickets.let_go(ticket)
            await tickets._exchange()
            has_backlog = broker.has_backlog
            await tickets.close()
            return has_backlog

    assert not asyncio.run(kept_after_the_failure())
