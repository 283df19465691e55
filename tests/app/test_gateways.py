"""`serve --gateways N` looks like one gateway from outside."""

import contextlib
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from batchwell import Loader, gateway_status
from batchwell.wire.errors import InvalidInput
from batchwell_service.gateway.access import Access
from tests.harness.albums import Album
from tests.harness.batches import digests, undisturbed
from tests.harness.processes import BATCHWELL, Process, is_running, run_batchwell, wait_until
from tests.harness.toy import toy_entry, write_pipelines
from tests.harness.watching import await_verdict, series, training


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    album = Album(tmp_path_factory.mktemp("crew") / "album")
    album.write(toy=toy_entry(40))
    return album


@pytest.fixture(scope="module")
def redis(module_fleet):
    return module_fleet.redis()


@pytest.fixture(scope="module")
def crew(module_fleet, album, redis):
    flags = "--gateways", 3, "--budget", "300MiB", "--log-format", "json"
    return module_fleet.gateway(album.file, redis.url, 2, *flags)


def pids(gateway):
    return [each["pid"] for each in gateway.status().get("gateways", ())]


def rows_everywhere(gateway):
    """Connections are dealt by chance, so this many reach every process."""
    answers = (gateway.get("/v1/pipelines").json() for _ in range(30))
    return {answer["pipelines"][0]["rows"] if "pipelines" in answer else 0 for answer in answers}


def test_the_status_and_the_metrics_are_of_the_whole(crew, album):
    for address in (crew.grpc, crew.http):
        with Loader(address, "toy", 1) as loader:  # its calls go to one process after another
            assert digests(loader) == digests(undisturbed(album.file, "toy", 1))
    wait_until(lambda: not crew.status()["streams"] and not crew.status()["backlog"])
    sent = {series(crew, "samples_total")["toy",] for _ in range(8)}
    assert len(sent) == 1 and sent.pop() >= 80
    for status in (crew.status(), gateway_status(crew.grpc)):
        assert status["budget_bytes"] == 300 << 20 and len(status["gateways"]) == 3
        assert [each["workers"] for each in status["pipelines"]] == [2, 2]
        assert len({each["id"] for each in status["trainers"]}) == len(status["trainers"])
    assert crew.get("/metrics").text.count("process_cpu_seconds_total{process=") == 3
    assert "toy" in run_batchwell("status", crew.http).stdout
    entries = [json.loads(line) for line in crew.log.splitlines()]
    assert {entry["logger"] for entry in entries} == {"batchwell"}
    assert sum("ready at" in entry["message"] for entry in entries) == 1


def test_endless_streams_are_evened_out_and_judged_together(crew):
    large = {"size": 1_000_000, "sleep": 0.02}
    with contextlib.ExitStack() as trainers:
        for rank in range(3):
            place = {"rank": rank, "world_size": 3, "prefetch": 0}
            trainers.enter_context(training(crew.http, options=large, **place))

        def is_even_and_reported():
            status = crew.status()
            streaming = {stream["trainer"] for stream in status["streams"]}
            own = [each for each in status["trainers"] if each["number"] in streaming]
            has_reports = len(own) == 3 and all(each["wait_share"] for each in own)
            return has_reports and [each["streams"] for each in status["gateways"]] == [1, 1, 1]

        wait_until(is_even_and_reported)
        await_verdict(crew, "workers", "the worst off of 3 trainers")


def test_a_process_that_dies_is_replaced(crew, album):
    expected = digests(undisturbed(album.file, "toy", 4, epochs=3))
    with Loader(crew.grpc, "toy", 4) as loader:
        received, before = digests(loader), pids(crew)
        sent = crew.metric("samples_total")
        workers = psutil.Process(before[0]).children(recursive=True)
        os.kill(before[0], signal.SIGKILL)
        assert received + digests(loader) + digests(loader) == expected
    wait_until(lambda: len(now := pids(crew)) == 3 and now[0] != before[0])
    assert pids(crew)[1:] == before[1:] and crew.metric("samples_total") > sent
    wait_until(lambda: workers and not any(map(is_running, workers)), "its workers to end")
    assert all(crew.get("/readyz").is_success for _ in range(10))
    assert "ended with signal 9, and is replaced" in crew.log and "Traceback" not in crew.log


def test_reloads_and_readiness_are_of_the_whole(fleet, tmp_path):
    album, redis = Album(tmp_path / "album"), fleet.redis()
    crew = fleet.gateway(album.file, redis.url, 0, "--gateways", 2)
    said = run_batchwell("reload", crew.grpc)
    assert said.returncode == 0 and "2 gateways answered" in said.stdout
    album.add()
    crew.popen.send_signal(signal.SIGHUP)
    wait_until(lambda: rows_everywhere(crew) == {16})
    album.add()  # which only a successor would find
    os.kill(pids(crew)[0], signal.SIGKILL)
    crew.await_log("so all reload")
    wait_until(lambda: rows_everywhere(crew) == {20})

    def answers():
        return {crew.get("/readyz").status_code for _ in range(10)}

    redis.kill()
    wait_until(lambda: answers() == {503})
    assert "Redis" in crew.get("/readyz").text and crew.status()["broker"]["problem"]
    redis.start().ready()
    wait_until(lambda: answers() == {200})


@pytest.mark.parametrize("gateways", [1, 2])
@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_another_serve_cannot_share_a_port(crew, album, redis, kind, gateways):
    ports = {"grpc": 0, "http": 0} | {kind: getattr(crew, f"{kind}_port")}
    flags = [f"--{name}-port={port}" for name, port in ports.items()]
    done = run_batchwell("serve", album.file, "--redis", redis.url, "--gateways", gateways, *flags)
    assert done.returncode == 1
    assert f"the port is in use; choose another --{kind}-port" in done.stderr


def test_a_reserved_port_is_in_use_before_any_process_listens():
    with Access().reserve(0, "--grpc-port") as held, pytest.raises(InvalidInput, match="in use"):
        Access().reserve(held.getsockname()[1], "--grpc-port")


def test_a_successor_listens_where_its_parent_checked(monkeypatch):
    """Its name may since have come to mean an address that needs a token."""
    moved = socket.getaddrinfo("127.0.0.2", None, type=socket.SOCK_STREAM)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: moved)
    access = Access("moved.localhost", shared_address="127.0.0.1")
    with access.bind(0, "--http-port") as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
    assert access.endpoint(1) == "127.0.0.1:1"


def test_mistakes_are_said_once(album, redis, tmp_path):
    free = "--grpc-port=0", "--http-port=0", "--gateways=2"
    assert "add --redis" in run_batchwell("serve", album.file, *free).stderr
    done = run_batchwell("serve", tmp_path / "absent.yaml", "--redis", redis.url, *free)
    assert done.returncode == 1 and done.stderr.count("error:") == 1
    assert "absent.yaml" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("to_group", [False, True])
def test_any_free_ports_and_a_gentle_stop(fleet, tmp_path, gate, to_group):
    file, redis = write_pipelines(tmp_path, toy=toy_entry(8)), fleet.redis()
    flags = "--gateways=2", "--workers=1", "--grpc-port=0", "--http-port=0", "--redis", redis.url
    crew = Process([*BATCHWELL, "serve", file, *flags], tmp_path / "crew.log")
    fleet.callback(crew.kill)
    other = fleet.gateway(file, redis.url)
    grpc, http = crew.await_log(r"ready at (\S+) and (\S+),").groups()
    assert len(Loader(grpc, "toy", 4)) == 2 and len(gateway_status(http)["gateways"]) == 2
    family = crew.children()
    loader = Loader(other.grpc, "toy", 8, options=gate.at(0), timeout=30)
    with loader, ThreadPoolExecutor(1) as threads:
        batch = threads.submit(loader.peek)
        wait_until(lambda: gate.entered)
        if to_group:
            for pid in (crew.pid, *(each["pid"] for each in gateway_status(http)["gateways"])):
                os.kill(pid, signal.SIGTERM)
        else:
            crew.popen.terminate()
        wait_until(lambda: not any(map(is_listening, filter(is_running, family))))
        gate.open()
        assert len(batch.result()["index"]) == 8 and gate.attempts == 1
    assert crew.popen.wait(30) == 0 and not any(map(is_running, family))
    assert "Traceback" not in crew.log and "replaced" not in crew.log


def is_listening(process):
    with contextlib.suppress(psutil.Error):
        return any(each.status == "LISTEN" for each in process.net_connections())
    return False
