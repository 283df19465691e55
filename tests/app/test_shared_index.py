"""Gateways and workers with an index store, each with a cache folder of its own."""

import itertools
import re

import pytest

from batchwell import Loader
from tests.app.test_reload import listed, reload
from tests.harness.albums import Album
from tests.harness.batches import digests, undisturbed
from tests.harness.image_sets import image_entry, png, tar_bytes
from tests.harness.processes import BATCHWELL, Process, run_batchwell, wait_until
from tests.harness.storage import WebServer, use_endpoint
from tests.harness.toy import write_pipelines


@pytest.fixture
def machine(tmp_path):
    numbers = itertools.count()

    def flags(store=tmp_path / "store"):
        return "--index-store", store, "--cache-dir", tmp_path / f"cache{next(numbers)}"

    return flags


def test_new_machines_serve_a_running_jobs_older_version(fleet, machine, tmp_path):
    redis, album = fleet.redis(), Album(tmp_path / "album")
    expected = digests(undisturbed(album.file, "album", 4, 2))
    assert run_batchwell("index", album.file, *machine()).returncode == 0
    album.add()

    def start():
        worker = fleet.worker(album.file, redis.url, 1, *machine(), wait=False)
        return fleet.gateway(album.file, redis.url, 0, *machine()), worker.ready()

    gateway, worker = start()
    with Loader(gateway.grpc, "album", 4) as running:
        assert digests(running) == expected[:3]
        state = running.state_dict()
    assert "album: changed, 16 rows (before 12)" in reload(gateway.grpc)
    for each in (gateway, worker):
        each.kill()
    gateway, worker = start()
    with Loader(gateway.grpc, "album", 4) as resumed:
        resumed.load_state_dict(state)
        assert (digests(resumed), listed(gateway)["rows"]) == (expected[3:], 16)
    assert "takes the index of" in worker.log
    logs = [each.log for each in fleet.processes[1:]]
    assert ["files have come or gone" in log for log in logs] == [True, True, False, False]
    assert not any(re.search("Traceback|WARNING(?!.*come or gone)", log) for log in logs)


def test_one_machine_scans_for_a_reload_and_all_agree_though_files_keep_coming(
    fleet, machine, tmp_path, monkeypatch
):
    with WebServer() as web:
        use_endpoint(monkeypatch, web.url)

        def add(number):
            web.files = web.files | {f"data/{number}.tar": tar_bytes({"a.png": png(number)})}

        add(0)
        redis = fleet.redis()
        file = write_pipelines(tmp_path, album=image_entry("tar", "s3://data"))
        gateway = fleet.gateway(file, redis.url, 1, *machine())
        worker = fleet.worker(file, redis.url, 1, *machine())

        def meanwhile(name):
            """In the middle of the scan, a shard comes and another machine starts."""
            if name == "data/1.tar" and "data/2.tar" not in web.files:
                add(2)
                late.append(fleet.gateway(file, redis.url, 0, *machine()))

        late, web.before = [], meanwhile
        add(1)
        web.requests.clear()
        said = reload(gateway.grpc)
        assert "album: changed, 2 rows (before 1)" in said and "differ" not in said
        wait_until(lambda: late and listed(late[0])["rows"] == 2)
        assert sum("list-type" in path for _, path in web.requests) == 2  # its survey, and its scan
        assert worker.log.count("takes the index of") == 2


def test_a_follower_scans_for_itself_if_the_asker_ends(fleet, machine, tmp_path, monkeypatch):
    with WebServer() as web:
        use_endpoint(monkeypatch, web.url)
        web.files, redis = {"data/0.tar": tar_bytes({"a.png": png()})}, fleet.redis()
        file = write_pipelines(tmp_path, album=image_entry("tar", "s3://data"))
        asker, follower = (fleet.gateway(file, redis.url, 0, *machine()) for _ in range(2))

        def end_the_asker(name):
            if name == "data/1.tar" and asker.popen.poll() is None:
                follower.await_log("reloading")
                asker.popen.terminate()
                asker.popen.wait()

        web.files["data/1.tar"], web.before = web.files["data/0.tar"], end_the_asker
        command = Process([*BATCHWELL, "reload", asker.grpc], tmp_path / "reload.log")
        fleet.callback(command.kill)
        wait_until(lambda: listed(follower)["rows"] == 2)


def test_a_web_server_is_a_read_only_store_whose_password_is_never_shown(fleet, machine, tmp_path):
    redis, album, store = fleet.redis(), Album(tmp_path / "album"), tmp_path / "store"
    run_batchwell("index", album.file, *machine())
    with WebServer() as web:
        files = (each for each in store.rglob("*") if each.is_file())
        web.files = {str(each.relative_to(store)): each.read_bytes() for each in files}
        url = web.url.replace("://", "://me:hush@") + "?token=hush"
        web.refusal = lambda headers: "Authorization" not in headers and 401
        worker = fleet.worker(album.file, redis.url, 1, *machine(url), wait=False)
        gateway = fleet.gateway(album.file, redis.url, 0, *machine(url))
        assert "takes the index of" in worker.ready().log
        album.add()
        said = reload(gateway.grpc)
        assert "album: changed, 16 rows" in said and "can only be read" in gateway.log
        web.refusal = lambda headers: 403
        said += reload(gateway.grpc)
        assert "403" in worker.log and {method for method, _ in web.requests} == {"GET"}
        refused = run_batchwell("index", album.file, *machine(url))
    kept = [each.read_bytes() for each in tmp_path.glob("cache*/versions/*/*/version.json")]
    shown = [said, refused.stderr, gateway.log, worker.log, gateway.get("/v1/status").text]
    assert refused.returncode == 1 and kept and "hush" not in repr([*kept, *shown])
