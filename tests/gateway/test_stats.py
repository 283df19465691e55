"""loader.stats(), its reports, and `batchwell bench`."""

import json
import pickle
import threading
import time

import pytest

from batchwell import Loader, _stats
from batchwell._transport.grpc_direct import DirectCall
from batchwell.wire.errors import InvalidInput
from tests.harness.batches import digests, undisturbed
from tests.harness.processes import run_batchwell, wait_until


def test_stats_leave_out_the_start_and_count_each_wait(gateway, gate):
    options = {"faults": {"0": "gate"}, "gate": str(gate.path), "sleep": 0.05}
    with Loader(gateway.grpc, "toy", 4, shuffle=False, options=options, subset=22) as loader:
        assert set(loader.stats().values()) == {0}
        threading.Timer(1, gate.open).start()
        batches = iter(loader)
        next(batches)
        first = loader.stats()
        assert first["first_batch_seconds"] > 0.2 and first["wait_seconds"] == 0
        list(batches)
        stats = loader.stats(reset=True)
        assert (stats["batches"], stats["samples"]) == (6, 22) and stats["wait_share"] > 0.5
        assert stats["wait_share"] == pytest.approx(stats["wait_seconds"] / stats["seconds"])
        assert stats["samples_per_second"] == pytest.approx(22 / stats["seconds"])
        time.sleep(0.05)
        after = loader.stats()
        assert after["seconds"] >= 0.05 and (after["batches"], after["wait_share"]) == (0, 0)
        assert pickle.loads(pickle.dumps(loader)).stats()["seconds"] == 0


def test_a_wait_counts_while_it_lasts(gateway, gate):
    with Loader(gateway.http, "toy", 4, shuffle=False, options=gate.at(4)) as loader:
        trainer = threading.Thread(target=digests, args=(loader, 2))
        trainer.start()
        try:
            wait_until(lambda: loader.stats()["wait_seconds"] > 0.5)
            wait_until(lambda: gateway.status()["verdict"]["bound"] == "workers")
        finally:
            gate.open()
            trainer.join()


@pytest.mark.parametrize("trouble", ["refused", "stuck"])
def test_reports_cannot_harm_a_trainer(gateway, file, monkeypatch, trouble):
    tried, release = threading.Event(), threading.Event()

    def report(call, _):
        tried.set()
        if trouble == "stuck":
            release.wait()
        call._download.post(call._headers("Unknown"), bytes(5))
        raise InvalidInput("refused")

    monkeypatch.setattr(DirectCall, "report", report)
    monkeypatch.setattr(_stats, "REPORT_SECONDS", 0.02)
    with Loader(gateway.grpc, "toy", 4) as loader:
        batches = iter(loader)
        received = digests(batches, 1)
        assert tried.wait(60)
        assert received + digests(batches, 30) == digests(undisturbed(file, "toy", 4), 31)
    release.set()
    wait_until(lambda: "batchwell-report" not in [each.name for each in threading.enumerate()])


def test_bench_on_a_file_says_where_the_time_goes(file):
    flags = ("--seconds=3", "--workers=1", "--batch-size=4", '--options={"read_sleep": 0.05}')
    result = json.loads(run_batchwell("bench", file, "toy", *flags, "--json").stdout)
    assert result["verdict"]["bound"] == "workers" and result["workers"] == 1
    assert 0 < result["samples_per_second"] < 25 and result["first_batch_seconds"] >= 0.2
    assert result["seconds_per_sample"]["read"] >= 0.05 and result["bytes_per_second"] > 0


def test_bench_on_a_gateway_takes_a_fresh_seed(gateway):
    flags = ("--seconds=4", "--step-seconds=0.3", "--batch-size=2")
    first, second = (
        run_batchwell("bench", url, "toy", *flags) for url in (gateway.grpc, gateway.http)
    )
    for result in (first, second):
        assert result.stderr == "" and "Bound by the trainer" in result.stdout
        assert "samples/s" in result.stdout and "first batch" in result.stdout
    assert len({each.stdout.split("seed ")[1].split(",")[0] for each in (first, second)}) == 2
