import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from batchwell import BadSampleWarning, Loader
from batchwell_service.broker.task import Manifest
from batchwell_service.cli import status as status_command
from batchwell_service.cli.tables import work
from batchwell_service.gateway.monitor import Monitor
from tests.harness.batches import digests
from tests.harness.image_sets import image_entry, png, write_files
from tests.harness.processes import ROOT, run_batchwell, wait_until
from tests.harness.toy import toy_entry, write_pipelines
from tests.harness.watching import CODES, MARKUP, await_verdict, series, training


def post(gateway, route, **body):
    return gateway.client.post(route, json=body)


def test_a_batch_that_jobs_share_is_counted_as_made_once(fleet, file):
    gateway = fleet.gateway(file)
    options = {"faults": {"1": "bad"}, "read_sleep": 0.002}
    jobs = [Loader(gateway.grpc, "toy", 4, shuffle=False, options=options) for _ in range(3)]
    # A batch counts just after it is sent, and a pass that is dropped hangs up at once.
    passes = zip(*jobs, strict=True)
    with pytest.warns(BadSampleWarning):
        digests(passes, 20)
    wait_until(lambda: series(gateway, "batches_total")["toy",] >= 60)
    for job in jobs:
        job.close()

    def is_quiet():
        status = gateway.status()
        return not status["streams"] and not status["backlog"]

    wait_until(is_quiet)
    made = series(gateway, "made_batches_total")["toy",]
    wait_until(lambda: gateway.status()["workers"][0]["batches"] >= made >= 20)
    assert series(gateway, "bad_samples_total")["toy",] == 3
    stages = series(gateway, "stage_seconds_total")
    assert stages["toy", "read"] >= made * 4 * 0.002 and stages["toy", "decode"] == 0
    assert all(stages["toy", stage] > 0 for stage in ("transform", "encode", "store"))


def test_a_trainers_text_reaches_no_label_and_no_terminal(gateway):
    with training(gateway.grpc, step=0.05):
        await_verdict(gateway, "trainer")
        body = {"pipeline": "toy", "batch_size": 1, "trainer": MARKUP, "limit": 1}
        with gateway.client.stream("POST", "/v1/stream", json=body):
            # Its first batch starts its figures afresh.
            wait_until(lambda: all(each["position"] for each in gateway.status()["streams"]))
            report = {"trainer": MARKUP, "pipeline": "toy", "seconds": 2, "wait_seconds": 9}

            def ratio():  # a wait counts once the gateway has watched the stream for a moment
                assert post(gateway, "/v1/report", **report, name=MARKUP + CODES).status_code == 200
                return series(gateway, "trainer_wait_ratio").get(("toy", "1"))

            assert wait_until(ratio) == 1
            assert "onerror" not in gateway.get("/metrics").text
            shown = run_batchwell("status", gateway.http).stdout
    assert MARKUP + r"\x1b[2J\n2000" in shown and "\x1b" not in shown


def test_bad_and_stray_reports(gateway):
    assert post(gateway, "/v1/report", trainer="x", pipeline="gone", seconds=1).status_code == 200
    refusal = post(gateway, "/v1/report", trainer="x", pipeline="toy", wait_seconds=-1)
    assert refusal.status_code == 400 and "wait_seconds" in refusal.text
    assert gateway.status()["trainers"] == [] and "gone" not in gateway.get("/metrics").text


def test_cache_hits_are_summed_and_shown():
    monitor = Monitor()
    monitor.watch({"photos": "queue"})
    for hits in (1, 5):
        monitor.count_made("photos", 8, Manifest("", 1, 1, cache_hits=hits, cache_misses=8 - hits))
    recent = monitor.pipelines["photos"].recent()
    assert (recent["cache_hits"], recent["cache_misses"]) == (6, 10)
    figures = {"seconds_per_sample": {"read": 0.001}, "cache_hit_share": 0.375}
    assert work(figures) == "1.00 ms a sample: read 100%; cache hits 38%"


@pytest.mark.parametrize("broker", ["embedded", "redis"])
def test_a_real_caches_hits_reach_the_metrics_and_the_status(fleet, tmp_path, broker):
    folder = write_files(tmp_path / "photos", {f"{number}.png": png(number) for number in range(6)})
    entry, other = (image_entry("folder", str(folder), {"size": size}) for size in (16, 8))
    file = write_pipelines(tmp_path, cached=entry | {"cache": "10MB"}, plain=other)
    gateway = fleet.gateway(file, fleet.redis().url if broker == "redis" else None, 1)
    with training(gateway.grpc, "cached", 3, 0.05), training(gateway.grpc, "plain", 3, 0.05):
        wait_until(lambda: series(gateway, "made_samples_total")["plain",] >= 60)
        wait_until(lambda: series(gateway, "cache_hits_total")["cached",] >= 60)
        cached, plain = gateway.status()["pipelines"]
        assert 0 < cached["cache_hit_share"] <= 1 and plain["cache_hit_share"] is None
        assert run_batchwell("status", gateway.grpc).stdout.count("; cache hits ") == 1
    wait_until(lambda: not any(map(gateway.status().get, ("streams", "backlog"))))
    made, hits, misses = (
        series(gateway, f"{name}_total") for name in ("made_samples", "cache_hits", "cache_misses")
    )
    assert (hits["cached",], misses["cached",]) == (made["cached",] - 6, 6)
    assert hits["plain",] == misses["plain",] == 0


def test_every_metric_is_in_the_manual(gateway):
    manual = Path(ROOT, "docs/monitoring.md").read_text()
    for family in text_string_to_metric_families(gateway.get("/metrics").text):
        if family.name.startswith("batchwell_") and not family.name.endswith("_created"):
            suffix = "_total" if family.type == "counter" else ""
            assert f"`{family.name.removeprefix('batchwell_')}{suffix}`" in manual


@pytest.mark.slow
def test_promtool_accepts_them(fleet, tmp_path):
    assert shutil.which("promtool"), "install Prometheus, and put promtool on PATH"
    name = 'a "quoted" \\ name'
    gateway = fleet.gateway(write_pipelines(tmp_path, **{name: toy_entry(1000)}))
    with training(gateway.grpc, name, step=0.05):
        await_verdict(gateway, "trainer")
        text = gateway.get("/metrics").text
        assert series(gateway, "trainer_wait_ratio").keys() == {(name, "0")}
    check = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert (check.returncode, check.stdout + check.stderr) == (0, "")


def test_the_status_shows_versions_scans_and_errors(module_gateway, monkeypatch, capsys):
    state = module_gateway.status()
    (toy,) = state["pipelines"]
    state["pipelines"] = [
        toy | {"version": "abc", "old_versions": 2, "error": "bad edit", "scanning": "4 of 9"},
        toy | {"name": "gone", "version": None, "rows": None, "error": f"no folder{CODES}"},
    ]
    monkeypatch.setattr(status_command, "gateway_status", lambda *_: state)
    status_command.status(module_gateway.http)
    shown = capsys.readouterr().out
    assert "abc (+2 old)" in shown and "toy is being scanned: 4 of 9" in shown
    assert "toy keeps its version, since its reload failed: bad edit" in shown
    assert "gone is broken: no folder\\x1b[2J\n    2000" in shown
