"""A late task goes to a second worker, and a slow worker gets only work that can wait."""

import time

import pytest

from batchwell_service.broker.base import Offer, Work, WorkerInfo
from batchwell_service.broker.paces import slowness_of
from batchwell_service.broker.task import Task
from batchwell_service.gateway.lateness import Lateness
from tests.harness.batches import digests, undisturbed
from tests.harness.processes import wait_until
from tests.harness.redis_users import denials, rules_in_the_manual, set_user
from tests.harness.watching import series


@pytest.mark.parametrize("own_workers", [0, 1])
def test_the_first_result_of_a_late_task_wins(
    fleet, file, connect, gate, expected, in_background, own_workers
):
    url = fleet.redis().url
    gateway = fleet.gateway(file, url, own_workers)
    if not own_workers:
        fleet.worker(file, url)
    trainer = in_background(digests, connect(gateway.grpc, options=gate.at(41)))
    wait_until(lambda: gate.entered)
    fleet.worker(file, url, TOY_PASSES_GATES="1")
    assert trainer.result() == expected[:30]  # though the gate never opens
    retries = series(gateway, "retries_total")
    assert gate.attempts == 2 and retries["late",] >= 1 and not retries["lost_worker",]


def test_nobody_waits_for_a_slow_worker_until_it_is_the_last(fleet, file, connect):
    redis, options = fleet.redis(), {"size": 8, "sleep": 0.005}
    url = set_user(redis, *rules_in_the_manual())
    quick = fleet.worker(file, url, wait=False)
    fleet.worker(file, url, wait=False, TOY_SLOWNESS="60")
    gateway = fleet.gateway(file, url)
    wait_until(lambda: gateway.metric("workers") == 2)
    batches, seen = connect(gateway.grpc, options=options).forever(), []

    def slow_ones():
        seen.extend(digests(batches, 1))
        return [w for w in gateway.status()["workers"] if w["slowness"].get("toy", 1) >= 3]

    wait_until(slow_ones)
    seen += digests(batches, 20)  # past what it had taken before
    late = series(gateway, "retries_total")["late",]
    seen += digests(batches, 150)
    assert series(gateway, "retries_total")["late",] - late <= 1  # a busy machine may cause one
    quick.kill()
    seen += digests(batches, 12)
    expected = undisturbed(file, "toy", 4, len(seen) // 30 + 1, options={"size": 8}, shuffle=False)
    assert seen == digests(expected, len(seen)) and denials(redis) == []


def test_a_second_worker_that_cannot_read_leaves_the_first_alone(
    fleet, file, connect, gate, expected, in_background
):
    url = fleet.redis().url
    gateway = fleet.gateway(file, url, 1)
    options = {"faults": {"0": "io_here", "1": "gate"}, "gate": str(gate.path)}
    trainer = in_background(digests, connect(gateway.grpc, options=options), 1)
    wait_until(lambda: gate.entered)
    broken = fleet.worker(file, url, TOY_HAS_NO_DISK="1")
    wait_until(lambda: broken.log.count("a batch failed") >= 2)
    assert not series(gateway, "retries_total")["unavailable",]
    gate.open()
    assert trainer.result() == expected[:1] and gate.attempts == 1


@pytest.mark.slow
def test_a_slow_worker_is_tried_again_though_no_task_ever_waits(fleet, file, connect):
    url, options = fleet.redis().url, {"size": 8, "sleep": 0.005}
    fleet.worker(file, url, 2, wait=False)
    slow = fleet.worker(file, url, wait=False, TOY_SLOWNESS="20")
    gateway = fleet.gateway(file, url)
    wait_until(lambda: gateway.metric("workers") == 3)
    pids = wait_until(lambda: {child.pid for child in slow.children()})

    def after_a_batch(batches):
        digests(batches, 1)
        return next((w for w in gateway.status()["workers"] if pids & {*w["pids"]}), {})

    with connect(gateway.grpc, options=options) as loader:
        batches = loader.forever()
        wait_until(lambda: after_a_batch(batches).get("slowness", {}).get("toy", 1) >= 3)
    # These take the same time on both, and the trainer takes longer. They soon fill its buffers.
    batches = connect(gateway.grpc).forever()

    def has_recovered():
        time.sleep(0.3)
        return after_a_batch(batches)["slowness"].get("toy", 1) < 3

    wait_until(has_recovered)


def worker(name, seconds, processes=1, at_least=None):
    work = [Work("toy", "variant", 1.0, seconds, at_least)] if seconds or at_least else []
    offers = [Offer("toy", "queue", "data", processes)]
    return WorkerInfo(name, "", offers, list(range(processes)), 0, 0, 0, 0, work=work)


@pytest.mark.parametrize(
    ("own", "others", "before", "ratio"),
    [
        ((0.2,), [(0.01,), (0.01,)], None, 20),
        ((0.2,), [(0.01,), (0.2,), (0.2,)], None, 20),  # the quick one still makes most samples
        ((0.03, 64), [(0.01,)], None, None),
        ((0.012,), [(0.01,)], None, None),
        ((0.0005,), [(0.0001,)], None, None),
        ((None,), [(0.01,)], 20, 20),
        ((0.01,), [(0.01,)], 20, None),
        ((0.2,), [], 20, None),
        ((None, 1, 11), [(0.5,)], None, 22),
        ((60,), [(None, 1, 11)], None, None),  # the other has only begun its batch
        ((None, 1, 50), [(None, 1, 11)], None, None),
    ],
)
def test_who_counts_as_slow(own, others, before, ratio):
    others = [worker(str(number), *each) for number, each in enumerate(others)]
    found = slowness_of(worker("own", *own), others, {"queue": before} if before else {})
    assert found.get("queue") == pytest.approx(ratio)


def test_second_copies_that_never_win_stay_under_two_percent():
    lateness, task = Lateness(), Task("queue", "{}", 0, 0, [0], [0], [True])
    work = extra = 0.0
    for number in range(10_000):
        seconds = 1 if number % 10 else 8  # slow on any worker
        late_at = (at / 4 for at in range(4 * seconds) if lateness.is_late(task, at / 4))
        doubled = seconds - next(late_at, seconds)
        lateness.count(task, seconds, doubled)
        work, extra = work + seconds, extra + doubled
    assert 0 < extra < 0.02 * work
