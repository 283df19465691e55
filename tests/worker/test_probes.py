"""A worker's /healthz and /readyz, through its life."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from batchwell import Loader
from tests.harness.processes import NO_TRUST, free_port, run_batchwell, wait_until
from tests.harness.toy import write_pipelines


def ask(port, route):
    return httpx.get(
        f"http://127.0.0.1:{port}{route}", trust_env=False, verify=NO_TRUST, timeout=30
    )


def assert_alive_but_not_ready(port, reason):
    wait_until(lambda: reason in ask(port, "/readyz").text, reason)
    assert [ask(port, route).status_code for route in ("/healthz", "/readyz")] == [200, 503]


def test_a_worker_is_ready_only_while_it_can_take_tasks(toys, fleet, gate):
    redis, port = fleet.redis(), free_port()
    gateway = fleet.gateway(toys.file, redis.url)
    redis.signal_group(signal.SIGSTOP)  # which holds the worker in its start
    worker = fleet.worker(toys.file, redis.url, 1, "--probe-port", port, wait=False)
    worker.await_log("answering probes")
    assert_alive_but_not_ready(port, "is starting")
    redis.signal_group(signal.SIGCONT)
    worker.ready()
    assert ask(port, "/readyz").json() == {"status": "ok"}
    assert ask(port, "/v1/status").status_code == 404

    redis.kill()
    assert_alive_but_not_ready(port, "down or unreachable")
    redis.restart()
    wait_until(lambda: ask(port, "/readyz").is_success)

    loader = Loader(gateway.grpc, "toy", 4, shuffle=False, options=gate.at(0))
    with loader, ThreadPoolExecutor(1) as pool, socket.create_connection(("127.0.0.1", port)):
        first = pool.submit(loader.peek)
        wait_until(lambda: gate.entered)
        worker.popen.send_signal(signal.SIGTERM)
        try:
            assert_alive_but_not_ready(port, "shutting down")
        finally:
            gate.open()
        assert first.result()["index"].tolist() == [0, 1, 2, 3]
        assert worker.popen.wait() == 0 and "Traceback" not in worker.log


_NEEDS_A_MOUNT = """
from pathlib import Path

def make():
    return list(Path(__file__).with_name("mount").read_bytes())
"""


def test_a_worker_whose_processes_cannot_be_restarted_is_not_ready(fleet, tmp_path):
    (tmp_path / "mounted.py").write_text(_NEEDS_A_MOUNT)
    (mount := tmp_path / "mount").write_text("data")
    file = write_pipelines(tmp_path, it={"source": {"type": "python", "factory": "mounted:make"}})
    port = free_port()
    worker = fleet.worker(file, fleet.redis().url, 2, "--probe-port", port)
    first, second = worker.children()
    mount.unlink()
    first.kill()
    worker.await_log("cannot start")
    assert ask(port, "/readyz").is_success
    second.kill()
    assert_alive_but_not_ready(port, "cannot be restarted")
    assert str(tmp_path) not in ask(port, "/readyz").text
    mount.write_text("data")
    wait_until(lambda: ask(port, "/readyz").is_success)


@pytest.mark.parametrize("is_taken", [True, False])
def test_a_probe_address_that_cannot_be_used_is_named(toys, is_taken):
    flag = f"--probe-port={toys.http_port}" if is_taken else "--probe-host=a..b"
    result = run_batchwell(
        "worker", toys.file, f"--redis=redis://127.0.0.1:{free_port()}", "--probe-port=0", flag
    )
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and flag.partition("=")[0] in line
