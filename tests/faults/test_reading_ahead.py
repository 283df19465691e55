"""With slow reads, a second task waits for each process. It must outlive that process."""

import asyncio
import json
import signal
import threading

import psutil
import pytest

from batchwell_service.app.lifecycle import open_first, open_the_rest
from batchwell_service.base.memory_file import memory_file
from batchwell_service.broker.task import Task
from batchwell_service.data.index_cache import default_cache_dir
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.pipeline.config import read_entries
from batchwell_service.worker.pool import Pool
from batchwell_service.worker.runner import Runner
from tests.harness.batches import coco_entry, digests, undisturbed
from tests.harness.image_sets import image_entry, png
from tests.harness.processes import wait_until
from tests.harness.storage import WebServer
from tests.harness.toy import write_pipelines

NAMES = [f"{n:03}.png" for n in range(72)]


@pytest.fixture
def web():
    with WebServer() as server:
        server.files = {name: png(n) for n, name in enumerate(NAMES)}
        lines = (json.dumps({"file_name": name}) for name in NAMES)
        server.files["metadata.jsonl"] = "\n".join(lines).encode()
        yield server


@pytest.mark.parametrize("fault", ["kill", "drain", "drain the group"])
def test_waiting_tasks_outlive_their_processes(fault, web, fleet, tmp_path, connect, in_background):
    file = write_pipelines(tmp_path, p=image_entry("folder", web.url))
    expected = digests(undisturbed(file, "p", 4, shuffle=False))
    redis = fleet.redis()
    worker = fleet.worker(file, redis.url, 2, wait=False)
    gateway = fleet.gateway(file, redis.url)
    is_open, held = threading.Event(), []

    def before(name):
        if name in NAMES[32:]:
            held.append(name)
            is_open.wait(60)

    def leases():
        lanes = set(redis.client.scan_iter("bw1:{tasks}:*", _type="stream"))
        return sum(redis.client.xpending(lane, "workers")["pending"] for lane in lanes)

    def pids():
        return [pid for each in gateway.status()["workers"] for pid in each["pids"]]

    wait_until(lambda: len(pids()) == 2, "both processes")
    web.before = before
    trainer = in_background(digests, connect(gateway.grpc, "p", max_bad=0))
    wait_until(lambda: len(held) >= 8 and leases() > 2, "a waiting task")
    if fault == "kill":
        for pid in pids():
            psutil.Process(pid).kill()
    else:
        (worker.popen.send_signal if fault == "drain" else worker.signal_group)(signal.SIGTERM)
    is_open.set()
    if fault != "kill":
        assert worker.popen.wait(60) == 0 and leases() == 0
        fleet.worker(file, redis.url)
    assert trainer.result() == expected
    assert gateway.metric("retries_total") == 0


def test_a_local_pipeline_wants_no_second_task_after_a_remote_one(web, tmp_path, figures):
    file = write_pipelines(tmp_path, far=image_entry("folder", web.url), near=coco_entry(figures))

    async def rooms():
        catalog, found, results = Catalog(file, default_cache_dir()), [], asyncio.Queue()
        await open_first(catalog, read_entries(file))
        runner = Runner(Pool(catalog, 1, None))
        try:
            await runner.start()
            await open_the_rest(catalog, runner.pool)
            for pipeline in catalog.open_versions():
                with memory_file() as frames:
                    task = Task(pipeline.queue, "{}", 0, 0, [0], [0], [True])
                    runner.launch(task, task.job, results.put, frames.fileno)
                    assert (await results.get()).frames
                await runner.drain(60)
                found.append(await runner.room())
        finally:
            await runner.close()
        return found

    assert asyncio.run(rooms()) == [2, 1]
