"""What every broker must do, with real worker processes and the manual's Redis user."""

import asyncio
import contextlib
import json
import time

import pytest

from batchwell.wire.decode import decode_batch
from batchwell.wire.frames import parse_frame
from batchwell_service.broker.base import Pending
from batchwell_service.broker.local_first import LocalFirstBroker
from batchwell_service.broker.redis.broker import RedisBroker
from batchwell_service.broker.task import Failure, Manifest, Task
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.worker.embedded import embedded_broker
from batchwell_service.worker.pool import Pool
from batchwell_service.worker.redis_worker import RedisWorker
from batchwell_service.worker.runner import Runner
from tests.harness.batches import open_pipeline
from tests.harness.redis_users import denials, rules_in_the_manual, set_user
from tests.harness.toy import Gate, toy_entry, write_pipelines


class Bench:
    """A broker with one worker process, driven from plain functions."""

    def __init__(self, run, broker, queue):
        self.run, self.broker, self.queue, self.hints = run, broker, queue, []
        run(broker.start(self.hints.append))

    def task(self, *rows, **options):
        return Task(
            self.queue, json.dumps(options), 0, 0, list(rows), list(rows), [True] * len(rows)
        )

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.run(asyncio.sleep(0.01))

    def state(self, task):
        return self.run(self.broker.want([task]))[0]

    def result(self, task):
        self.until(lambda: not isinstance(self.state(task), Pending))
        return self.state(task)

    def frames(self, task, manifest):
        frames = []
        while len(frames) < manifest.frames:
            frames += self.run(self.broker.read(task, manifest, len(frames))) or [None]
        return frames


@pytest.fixture(scope="module", params=["embedded", "redis", "cluster", "local first"])
def bench(request, module_fleet):
    file = write_pipelines(module_fleet.folder, toy=toy_entry())
    pipeline = open_pipeline(file, "toy")
    if request.param == "embedded":
        broker = embedded_broker(Catalog.of(pipeline), 1)
    else:
        server = module_fleet.cluster() if request.param == "cluster" else module_fleet.redis()
        url = set_user(server, *rules_in_the_manual())
        broker = RedisBroker(url, lease_seconds=30)
    with asyncio.Runner() as runner, contextlib.ExitStack() as cleanup:
        if request.param == "local first":
            processes = Runner(Pool(Catalog.of(pipeline), 1, url))
            broker = LocalFirstBroker(processes, 1, broker)
            worker = RedisWorker(processes, url, broker)
            cleanup.callback(lambda: runner.run(worker.close()))
            runner.run(worker.start())
        elif request.param != "embedded":
            module_fleet.worker(file, url)
        cleanup.callback(lambda: runner.run(broker.close()))
        yield Bench(runner.run, broker, pipeline.queue)
    assert request.param == "embedded" or denials(server) == []


def test_a_task_becomes_its_frames(bench):
    task = bench.task(3, 1, 2, size=900_000)
    manifest = bench.result(task)
    frames = bench.frames(task, manifest)
    assert (manifest.frames, manifest.size) == (3, sum(map(len, frames)))
    assert {parse_frame(frame).tag for frame in frames} == {task.tag}
    assert decode_batch((parse_frame(f).payload for f in frames), 3).rows == [3, 1, 2]
    assert bench.frames(task, manifest) == frames


def test_frames_stay_as_they_are_while_someone_holds_them(bench):
    held = []
    for row, size in enumerate([6_000_000, 6_000_000, 5_500_000, 3_000_000, 10, 7_000_000] * 2):
        task = bench.task(20 + row, size=size)
        manifest = bench.result(task)
        frames = bench.frames(task, manifest)
        assert decode_batch((parse_frame(f).payload for f in frames), 9).rows == [20 + row]
        if row % 4 == 0:
            held.append((frames[0], bytes(frames[0])))
        del frames
        bench.run(bench.broker.release([task]))
    assert all(frame == copy for frame, copy in held)


def test_asking_again_makes_nothing_twice_and_the_end_is_announced(bench, gate):
    task = bench.task(4, **gate.at(4))
    bench.until(lambda: bench.state(task) is Pending.RUNNING and gate.entered)
    behind = bench.task(5, **gate.at(4))
    assert bench.run(bench.broker.want([behind, task])) == [Pending.QUEUED, Pending.RUNNING]
    gate.open()
    bench.until(lambda: task.id in bench.hints)
    assert isinstance(bench.state(task), Manifest)
    bench.result(behind)
    assert gate.attempts == 1


def test_a_discarded_result_is_made_again_alike_and_attempts_never_mix(bench):
    task = bench.task(6)
    first = bench.result(task)
    frames = bench.frames(task, first)
    bench.run(bench.broker.discard(task, first))
    second = bench.result(task)
    assert second.attempt != first.attempt and bench.frames(task, second) == frames
    assert bench.frames(task, first) == [None]
    bench.run(bench.broker.discard(task, first))
    assert bench.state(task) == second


def test_a_released_batch_is_freed(bench):
    task = bench.task(7)
    manifest = bench.result(task)
    bench.run(bench.broker.release([task]))
    assert bench.frames(task, manifest) == [None]


def test_a_task_released_in_the_queue_is_never_made(bench, gate):
    job = {"faults": {"8": "gate", "9": "gate"}, "gate": str(gate.path)}
    blocker, unwanted = bench.task(8, **job), bench.task(9, **job)
    bench.until(lambda: bench.state(blocker) is Pending.RUNNING and gate.entered)
    assert bench.state(unwanted) is Pending.QUEUED
    bench.run(bench.broker.release([unwanted]))
    gate.open()
    bench.result(bench.task(10, **job))
    assert len(gate.entered) == 1


def counted(tmp_path, rows):
    """Options under which each sample takes 20 ms and notes itself, and the notes' gate."""
    (notes := Gate(tmp_path / "notes")).open()
    faults = dict.fromkeys(map(str, rows), "gate")
    return {"faults": faults, "gate": str(notes.path), "sleep": 0.02}, notes


def test_a_task_released_at_work_is_given_up(bench, tmp_path):
    options, notes = counted(tmp_path, [12])
    endless = bench.task(*[12] * 10_000, **options)
    bench.until(lambda: bench.state(endless) is Pending.RUNNING and notes.entered)
    bench.run(bench.broker.release([endless]))
    assert isinstance(bench.result(bench.task(13, **options)), Manifest)
    assert len(notes.entered) < 10_000


def test_a_long_batch_gives_way_to_another_job_and_loses_nothing(bench, tmp_path):
    rows = list(range(14, 44)) * 5
    options, notes = counted(tmp_path, rows)
    long = bench.task(*rows, **options)
    bench.until(lambda: bench.state(long) is Pending.RUNNING and len(notes.entered) > 10)
    plain = bench.task(*rows)
    frames = bench.frames(plain, bench.result(plain))
    assert len(notes.entered) < 150
    manifest = bench.result(long)
    assert len(notes.entered) == 150 and manifest.seconds["transform"] >= 150 * 0.02
    payloads = [parse_frame(each).payload for each in (*frames, *bench.frames(long, manifest))]
    assert bytes(payloads[0]) == bytes(payloads[1]) and len(payloads) == 2


def test_a_failure_is_a_result_too(bench):
    failure = bench.result(bench.task(11, faults={"11": "raise"}))
    assert isinstance(failure, Failure) and not failure.may_pass
    assert "toy-11" in failure.message and "a bug in the recipe" in failure.message


def test_workers_are_listed_with_what_they_serve(bench):
    bench.until(lambda: any(each.pids for each in bench.run(bench.broker.survey()).workers))
    (worker,) = bench.run(bench.broker.survey()).workers
    assert [(offer.name, offer.queue) for offer in worker.offers] == [("toy", bench.queue)]
