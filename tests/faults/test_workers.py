"""Workers die, freeze, join and leave. The trainer sees the undisturbed bytes."""

import os
import shutil
import signal

import psutil
import pytest

import batchwell
from tests.harness.batches import digests
from tests.harness.processes import ROOT, is_running, run_batchwell, wait_until
from tests.harness.toy import toy_entry, write_pipelines
from tests.harness.watching import series

SIZE = 270_000  # just enough for two frames a batch


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_pipelines(tmp_path_factory.mktemp("toy"), toy=toy_entry(120, size=SIZE))


@pytest.fixture(scope="module")
def service(module_fleet, file):
    redis = module_fleet.redis()
    return redis, module_fleet.gateway(file, redis.url)


@pytest.fixture
def hire(service, fleet, file):
    redis, gateway = service
    wait_until(lambda: not gateway.status()["workers"], "the last test's workers to expire")
    return lambda *arguments, **settings: fleet.worker(file, redis.url, *arguments, **settings)


def owner(workers, pid):
    return next(worker for worker in workers if worker.pid == psutil.Process(pid).ppid())


@pytest.mark.parametrize("broker", ["redis", "embedded"])
def test_a_worker_process_is_killed_frozen_and_terminated(
    broker, request, fleet, file, connect, gate, expected, in_background
):
    if broker == "redis":
        gateway = request.getfixturevalue("service")[1]
        request.getfixturevalue("hire")(2)
    else:
        gateway = fleet.gateway(file, workers=2)
    for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
        gate.path = gate.path.with_name(number.name)
        trainer = in_background(digests, connect(gateway.grpc, options=gate.at(41), max_bad=0))
        victim = psutil.Process(wait_until(lambda: gate.entered)[0])
        victim.send_signal(number)
        if number != signal.SIGTERM:
            wait_until(lambda: len(gate.entered) > 1, "another process to take the sample")
        gate.open()
        assert trainer.result() == expected[:30]
        wait_until(lambda process=victim: not is_running(process))
        assert number != signal.SIGTERM or gate.attempts == 1  # it finished its task first

    def is_whole_again():
        (worker,) = gateway.status()["workers"]
        return worker["restarts"] == 3 and len(worker["pids"]) == 2

    wait_until(is_whole_again)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_whole_worker_is_lost(service, hire, connect, gate, expected, in_background, number):
    workers = [worker.ready() for worker in [hire(wait=False) for _ in range(2)]]
    loader = connect(service[1].grpc, options=gate.at(41))
    trainer = in_background(digests, loader)
    victim = owner(workers, wait_until(lambda: gate.entered)[0])
    victim.signal_group(number)
    gate.open()
    assert trainer.result() == expected[:30]
    if number == signal.SIGSTOP:  # it wakes with a stale task, and does no harm
        victim.signal_group(signal.SIGCONT)
        assert digests(loader) == expected[30:60]


@pytest.mark.parametrize("joins_meanwhile", [True, False])
def test_sigterm_drains_and_another_worker_goes_on(
    service, hire, connect, gate, expected, in_background, joins_meanwhile
):
    gateway, leaving = service[1], hire()
    before = series(gateway, "retries_total")
    trainer = in_background(digests, connect(gateway.grpc, options=gate.at(41)))
    wait_until(lambda: gate.entered)
    leaving.signal_group(signal.SIGTERM)
    if joins_meanwhile:
        hire()
    assert leaving.popen.poll() is None
    gate.open()
    if not joins_meanwhile:
        leaving.popen.wait()
        hire()
    assert trainer.result() == expected[:30]
    assert leaving.popen.wait() == 0
    retries = {cause: n - before[cause] for cause, n in series(gateway, "retries_total").items()}
    late = joins_meanwhile and retries.pop(("late",))  # then the new worker may try it too
    assert gate.attempts <= 1 + bool(late) and not any(retries.values())


def test_a_long_task_is_not_taken_from_a_live_worker(
    service, hire, connect, gate, expected, in_background
):
    redis, gateway = service
    hire(2)
    trainer = in_background(digests, connect(gateway.grpc, options=gate.at(41, "gate_holding_gil")))
    wait_until(lambda: gate.entered)
    began = redis.client.time()[0]
    wait_until(lambda: redis.client.time()[0] > began + 5, "two leases to pass")
    gate.open()
    assert trainer.result() == expected[:30]
    assert gate.attempts == 1


@pytest.mark.fresh_interpreters
def test_workers_die_with_their_supervisor(hire):
    worker = hire(2)
    children = worker.children()
    os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, children)))
    assert len(children) == 2


def test_without_workers_the_error_says_so(service, hire, connect):
    with pytest.raises(batchwell.Error, match=r"in 6 s: no workers.*start `batchwell worker`"):
        digests(connect(service[1].grpc, timeout=6))


def test_workers_that_differ_are_turned_away(service, hire, fleet, file, connect, tmp_path):
    redis, gateway = service
    other_release = shutil.copytree(ROOT / "clients/python", tmp_path / "release")
    (other_release / "batchwell/_version.py").write_text('__version__ = "9.9.9"\n')
    paths = os.pathsep.join(map(str, (other_release, ROOT, ROOT / "service")))
    hire(wait=False, PYTHONPATH=paths)
    for name, entry in (("data", toy_entry(121, size=SIZE)), ("options", toy_entry(120))):
        fleet.worker(write_pipelines(tmp_path / name, toy=entry), redis.url, wait=False)
    wait_until(lambda: len(gateway.status()["workers"]) == 3)
    with pytest.raises(batchwell.Error, match="is turned away because"):
        digests(connect(gateway.grpc, timeout=6))
    assert [worker["batches"] for worker in gateway.status()["workers"]] == [0, 0, 0]
    shown = run_batchwell("status", gateway.http).stdout
    for reason in ("version 9.9.9", "its data differ", "its options or code differ"):
        assert reason in shown
