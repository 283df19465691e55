import json
import signal
from pathlib import Path

import cv2
import psutil
import pytest

from tests.harness.processes import free_port, is_running, run_batchwell, wait_until
from tests.harness.toy import toy_entry, write_pipelines


def test_preview_draws_all_overlays_from_a_file_or_a_gateway(figures, fleet, tmp_path):
    gateway = fleet.gateway(figures / "pipelines.yaml", wait=False)
    for name, target in (("file", figures / "pipelines.yaml"), ("url", gateway.ready().grpc)):
        result = run_batchwell("preview", target, "pose", "-o", tmp_path / f"{name}.png")
        assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "file.png").read_bytes() == (tmp_path / "url.png").read_bytes()
    sheet = cv2.imread(str(tmp_path / "file.png")).astype(int)
    lines = sheet.reshape(4, -1, 2, 4, sheet.shape[1] // 8, 3)[:, 20:]
    _, heat, pafs, mask = (lines[:, :, :, panel] for panel in range(4))
    assert (heat[..., 2] - heat[..., 0] > 60).any()  # the colour map's hot end
    assert (pafs.max(axis=-1) - pafs.min(axis=-1) > 120).any()
    assert (mask[..., [0, 2]].min(axis=-1) - mask[..., 1] > 120).any()  # magenta


@pytest.mark.fresh_interpreters
def test_check_reports_rows_and_what_was_left_out(figures):
    result = run_batchwell("check", figures / "pipelines.yaml", BATCHWELL_BATCH_SIZE="5")
    assert result.returncode == 0
    assert "24 rows" in result.stdout and "5 steps" in result.stdout
    assert "left out: 3 crowd regions" in result.stdout


def test_status_over_either_port(toys):
    assert "grouped" in run_batchwell("status", toys.grpc).stdout
    state = json.loads(run_batchwell("status", toys.http, "--json").stdout)
    assert state["workers"][0]["serves"] == ["toy", "grouped", "other"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("serve missing.yaml", "missing.yaml: No such file"),
        ("serve {file} --workers 0", "add --redis"),
        ("serve {file} --wrokers 2", "--workers"),
        ("serve {file} --budget lots", "512MiB"),
        ("serve {file} --host 0.0.0.0", "set --token, or pass --allow-anonymous"),
        ("serve {file} --grpc-port {taken} --http-port 0", "in use; choose another --grpc-port"),
        ("serve {file} --grpc-port 0 --http-port {taken}", "in use; choose another --http-port"),
        ("worker {file}", "--redis"),
        ("worker {file} --redis localhost:6379", "write redis://"),
        ("worker {file} --redis redis://127.0.0.1:{free}", "down or unreachable"),
        ("check {file} tyo", "did you mean 'toy'"),
        ("check {file} toy --cache-dir {file}", "--cache-dir"),
        ("preview grpc://127.0.0.1:{free} toy", "check that `batchwell serve` runs"),
        ("bench grpc://127.0.0.1:{free} toy", "check that `batchwell serve` runs"),
        ("bench {file} tyo", "did you mean 'toy'"),
        ("bench {file} toy --seconds 0", "--seconds"),
        ("bench {file} toy --options augment", "--options is not JSON"),
        ("preview {file} toy", "holds no image to draw"),
        ("preview {file} toy -o no/such/folder.png", "--output"),
    ],
)
def test_a_mistake_gets_one_line(toys, tmp_path, command, message):
    words = command.format(file=toys.file, taken=toys.grpc_port, free=free_port()).split()
    result = run_batchwell(*words, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode and line.startswith("error: ") and message in line


def shared_memory(processes):
    """Named segments outlive their processes; Batchwell must use none."""
    if not Path("/proc").exists():
        return []
    return [each.path for p in processes for each in p.memory_maps() if "/dev/shm" in each.path]


_TRAINER = """
import signal, sys
from batchwell import Loader
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
options = {"size": 300_000, "sleep": 0.02}  # always in mid-batch, and not on every core
for batch in Loader(sys.argv[1], "toy", 4, workers=2, options=options).forever():
    print("batch")
    if sys.argv[2] == "exit":
        break
"""


@pytest.fixture
def one_toy(tmp_path):
    """Each further pipeline would start a trial, and may start the workers again."""
    return write_pipelines(tmp_path, toy=toy_entry(22))


@pytest.mark.parametrize(
    ("broker", "number"),
    [
        pytest.param("embedded", signal.SIGINT, marks=pytest.mark.fresh_interpreters),
        ("embedded", signal.SIGTERM),
        ("redis", signal.SIGINT),
        pytest.param("redis", signal.SIGTERM, marks=pytest.mark.fresh_interpreters),
    ],
)
def test_a_signal_to_the_service_leaves_nothing_behind(one_toy, fleet, number, broker):
    redis = fleet.redis() if broker == "redis" else None
    gateway = fleet.gateway(one_toy, redis and redis.url, workers=2)
    fleet.script(_TRAINER, gateway.grpc, "stay").await_log("batch")
    family = [psutil.Process(gateway.pid), *gateway.children()]
    assert len(family) == 3 and shared_memory(family) == []
    gateway.signal_group(number)
    assert gateway.popen.wait() == 0 and not any(map(is_running, family))
    assert "Traceback" not in gateway.log and "ERROR" not in gateway.log


@pytest.mark.fresh_interpreters
def test_ctrl_c_during_the_start_is_quiet(toys, fleet):
    gateway = fleet.gateway(toys.file, workers=2, wait=False)
    children = wait_until(gateway.children)
    gateway.signal_group(signal.SIGINT)
    assert gateway.popen.wait() == 0 and not any(map(is_running, children))
    assert "Traceback" not in gateway.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_local_workers_end_with_a_trainer_that_has_no_main_guard(toys, fleet, number):
    trainer = fleet.script(_TRAINER, toys.file, "stay")
    trainer.await_log("batch")
    children = trainer.children()
    trainer.popen.send_signal(number)
    trainer.popen.wait()
    wait_until(lambda: not any(map(is_running, children)))
    assert len(children) == 2 and trainer.log.count("Traceback") == (number == signal.SIGINT)


def test_a_trainer_that_just_ends_exits_quietly(toys, fleet):
    trainers = [
        fleet.script(_TRAINER, target, "exit") for target in (toys.grpc, toys.http, toys.file)
    ]
    assert [(trainer.popen.wait(), trainer.log) for trainer in trainers] == [(0, "batch\n")] * 3
