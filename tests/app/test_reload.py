"""A running service reads its file and its data again."""

import shutil
import signal

import psutil
import pytest
import typer

from batchwell import Loader, gateway_reload
from batchwell.wire.errors import Changed, InvalidInput, NotFound, Timeout
from batchwell_service.cli import reload as reload_command
from tests.harness.albums import Album
from tests.harness.batches import digests, undisturbed
from tests.harness.processes import BATCHWELL, Process, is_running, run_batchwell, wait_until
from tests.harness.toy import write_pipelines


@pytest.fixture
def album(tmp_path):
    return Album(tmp_path / "album")


def reload(address, status=0, *flags):
    done = run_batchwell("reload", address, *flags)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def listed(gateway, name="album"):
    return next(each for each in gateway.status()["pipelines"] if each["name"] == name)


def passes(loader, count):
    return [each for _ in range(count) for each in digests(loader)]


def test_running_loaders_keep_their_version_and_new_ones_get_the_newest(fleet, album):
    gateway, before = fleet.gateway(album.file), digests(undisturbed(album.file, "album", 4, 9))
    with Loader(gateway.grpc, "album", 4) as running, Loader(gateway.http, "album", 4) as idle:
        assert passes(running, 1) == before[:3] and len(idle) == 3
        assert "album: unchanged, 12 rows" in reload(gateway.http)
        (worker,) = gateway.status()["workers"]
        assert worker["pids"] == [child.pid for child in gateway.children()]
        album.add()
        album.write(16, second=album.entry())
        said = reload(gateway.grpc)
        assert "album: changed, 16 rows (before 12)" in said and "second: added, 16 rows" in said
        with Loader(gateway.grpc, "album", 4) as new:
            assert digests(new) == digests(undisturbed(album.file, "album", 4))
            assert (listed(gateway)["version"], listed(gateway)["old_versions"]) == (new.version, 1)
        assert passes(running, 4) == before[3:15] and digests(idle) == before[:3]

        write_pipelines(album.folder, second=album.entry())
        gateway.signal_group(signal.SIGHUP)
        wait_until(lambda: listed(gateway)["version"] is None)
        removed = listed(gateway)
        assert (removed["error"], removed["workers"]) == (None, 1)
        assert "only running loaders" in removed["note"]
        with pytest.raises(NotFound, match="no pipeline 'album'"):
            len(Loader(gateway.grpc, "album", 4))
        assert passes(running, 4) == before[15:]
    wait_until(lambda: len(gateway.children()) == 1, "the older processes to end")
    assert gateway.status()["workers"][0]["restarts"] == gateway.metric("retries_total") == 0


def test_a_reload_reaches_its_whole_deployment_and_versions_outlive_restarts(
    fleet, album, tmp_path
):
    redis, stranger = fleet.redis(), Album(tmp_path / "stranger", 5)

    def cache(name):
        return "--cache-dir", tmp_path / name

    worker = fleet.worker(album.file, redis.url, 1, *cache("w"), wait=False)
    gateways = [fleet.gateway(album.file, redis.url, 0, *cache(n), wait=False) for n in "ab"]
    other = fleet.gateway(stranger.write(9), redis.url, 0, wait=False)
    for each in (worker, other, *gateways):
        each.ready()
    before = digests(undisturbed(album.file, "album", 4, 3))
    addresses = [each.grpc for each in gateways]
    with Loader(addresses, "album", 4) as running, Loader(addresses[1], "album", 4) as second:
        assert digests(running) == before[:3]
        state, early = running.state_dict(), Loader(addresses[0], "album", 2, rank=0, world_size=2)
        next(early_batches := early.forever())
        album.add()
        stranger.add()
        assert "2 gateways and 1 worker answered" in reload(gateways[0].http)
        assert len(second) == 4 and listed(other)["rows"] == 5

        late = Loader(addresses[1], "album", 2, rank=1, world_size=2)
        with early, late, pytest.raises(Changed, match=r"begun on different versions.*rank 1"):
            for _ in zip(early_batches, late.forever(), strict=True):
                pass

        for each in (worker, *gateways):
            each.kill()
        for each in [each.start() for each in (worker, *gateways)]:
            each.ready()
        assert digests(running) == before[3:6]
        second.load_state_dict(state)
        assert passes(second, 2) == before[3:]

    album.add()
    worker.popen.send_signal(signal.SIGHUP)
    wait_until(lambda: all(listed(each)["rows"] == 20 for each in gateways))
    assert not any("Traceback" in each.log for each in fleet.processes)


def test_a_version_waits_for_a_worker_whose_file_comes_late(fleet, album, tmp_path):
    redis, copy = fleet.redis(), shutil.copytree(album.folder, tmp_path / "copy")
    worker = fleet.worker(copy / "pipelines.yaml", redis.url, wait=False)
    gateway = fleet.gateway(album.file, redis.url)
    wait_until(lambda: listed(gateway)["workers"], "the gateway to know of the worker")
    album.write(16)
    said = reload(gateway.grpc, 1)
    assert "new loaders do not get version" in said and "the versions differ" in said
    with Loader(gateway.grpc, "album", 4) as loader:
        assert next(iter(loader))["image"].shape[2] == 8
    assert "its options or code differ" in listed(gateway)["note"] and not listed(gateway)["error"]
    shown = run_batchwell("status", gateway.grpc).stdout
    assert "album: new loaders do not get" in shown and "failed" not in shown
    shutil.copy(album.file, copy)
    wait_until(lambda: not listed(gateway)["note"])
    with Loader(gateway.grpc, "album", 4) as loader:
        assert next(iter(loader))["image"].shape[2] == 16

    album.write()  # the edit is taken back
    assert "the versions differ" in reload(gateway.grpc, 1)
    shutil.copy(album.file, copy)
    wait_until(lambda: worker.log.count("reloaded: album changed") == 2)


def test_reloads_that_overlap_or_that_a_worker_joins_late_come_to_an_end(fleet, album):
    redis = fleet.redis()
    worker = fleet.worker(album.file, redis.url, wait=False)
    gateway = fleet.gateway(album.file, redis.url)
    worker.ready()

    def has_all(name, count):
        report = gateway_reload(gateway.http, name, None)
        return report["is_done"] and len(report["answers"]) == count

    for name in "abc":
        gateway_reload(gateway.http, name, None)
    wait_until(lambda: all(has_all(name, 2) for name in "abc"))
    fleet.worker(album.file, redis.url, wait=False)
    wait_until(lambda: has_all("c", 3))


def test_the_command_names_one_who_never_answers(monkeypatch, capsys):
    answer = {"id": "g", "role": "gateway", "is_done": True, "error": None, "outcomes": []}
    report = {"is_done": False, "answers": [answer], "silent": ["old-worker"]}
    monkeypatch.setattr(reload_command, "gateway_reload", lambda *_: report)
    monkeypatch.setattr(reload_command, "_SECONDS_FOR_THE_SILENT", 0)
    with pytest.raises(typer.Exit) as end:
        reload_command.reload("grpc://127.0.0.1:1")
    assert end.value.exit_code == 1 and "old-worker did not answer" in capsys.readouterr().out


FILES = """
import os

class Data:
    def __init__(self, split="train"):
        self.names = sorted(os.listdir(os.path.join(os.path.dirname(__file__), split)))
    def __len__(self): return len(self.names)
    def __getitem__(self, index): return int(self.names[index])
"""


@pytest.fixture
def numbers(project):
    """A dataset of the names of files."""
    for name, text in (("mine.py", FILES), ("train/1", ""), ("val/7", "")):
        project.write(name, text)
    return project.file({"overridable": {"split": ["train", "val"]}})


def values(loader):
    return sorted(int(value) for batch in loader for value in batch)


@pytest.mark.slow
def test_all_keep_a_version_that_is_in_use_and_none_one_that_never_was(fleet, project, numbers):
    redis = fleet.redis()
    worker = fleet.worker(numbers, redis.url, wait=False)
    first, second = [fleet.gateway(numbers, redis.url, wait=False) for _ in range(2)]
    for each in (worker, first, second):
        each.ready()
    with Loader([first.grpc, second.grpc], "it", 4) as running:
        assert values(running) == [1]
        for name in "23":
            project.write(f"train/{name}", "")
            reload(first.grpc)
        wait_until(lambda: all(listed(each, "it")["old_versions"] <= 1 for each in (first, second)))
        wait_until(lambda: len(worker.children()) == 2)
        first.kill()
        assert [values(running) for _ in range(12)] == [[1]] * 12


def test_a_reload_renews_datasets_under_a_trainers_arguments(fleet, project, numbers):
    gateway = fleet.gateway(numbers)

    def load():
        return Loader(gateway.grpc, "it", 4, options={"split": "val"})

    with load() as running:
        assert values(running) == [7]
        reload(gateway.grpc)
        assert [values(running) for _ in range(12)] == [[7]] * 12
        project.write("val/8", "")
        reload(gateway.grpc)
        with load() as new:
            assert values(new) == [7, 8]
        with pytest.raises(Changed, match="has changed since this loader began"):
            while values(running) == [7]:
                pass


def test_a_gateway_that_starts_on_other_data_still_belongs_to_the_rest(fleet, album, tmp_path):
    redis, before = fleet.redis(), digests(undisturbed(album.file, "album", 4))
    old = fleet.gateway(album.file, redis.url, 1)
    with Loader(old.grpc, "album", 4) as loader:
        state = loader.state_dict()
    album.add()
    new = fleet.gateway(album.file, redis.url, 1, "--cache-dir", tmp_path / "empty")
    with Loader([new.grpc, old.grpc], "album", 4) as loader:
        loader.load_state_dict(state)
        assert digests(loader) == before
    first, second = (
        Loader(gateway.grpc, "album", 2, rank=rank, world_size=2)
        for rank, gateway in enumerate((old, new))
    )
    with first, second, pytest.raises(Changed, match="begun on different versions"):
        for _ in zip(first.forever(), second.forever(), strict=True):
            pass


def test_ranks_that_move_to_the_newest_on_either_side_of_a_reload(fleet, album):
    gateway = fleet.gateway(album.write(parts=album.entry(splits={"a": 0.5, "b": 0.5})))
    first, second = (Loader(gateway.grpc, "album", 2, rank=n, world_size=2) for n in range(2))
    with first, second, Loader(gateway.grpc, "parts", 4, split="b") as part:
        assert len(digests(first)) == len(digests(second)) == 3
        rows = digests(part)
        album.write(parts=album.entry(splits={"a": 0.5, "c": 0.5}))
        assert "parts: changed" in reload(gateway.grpc)
        part.set_epoch(0)
        assert digests(part) == rows

        first.load_state_dict(state := first.state_dict(), strict=False)
        album.add()
        reload(gateway.grpc)
        second.load_state_dict(state, strict=False)
        with pytest.raises(Changed, match="begun on different versions"):
            for _ in zip(first, second, strict=False):
                pass


def test_a_broken_pipeline_fails_alone_and_a_failed_reload_changes_nothing(fleet, album):
    missing = album.entry() | {"source": {"type": "folder", "path": "later"}}
    broken = {"typo": album.entry(epochsize=3), "missing": missing}
    broken["code"] = album.entry(transforms=["nowhere:f"])
    gateway = fleet.gateway(album.write(**broken), None, 1, "--token", "secret")
    gateway.client.headers["authorization"] = "Bearer secret"
    shown = run_batchwell("status", gateway.grpc, "--token", "secret").stdout
    for name, cause in (("typo", "epoch_size"), ("missing", "later"), ("code", "nowhere")):
        with pytest.raises(InvalidInput, match=f"{cause}.*batchwell reload"):
            len(Loader(gateway.grpc, name, 4, token="secret"))
        assert cause in listed(gateway, name)["error"] and cause in shown
        assert cause in gateway.get(f"/v1/preview?pipeline={name}").text
    assert gateway.get("/readyz").status_code == 200
    assert "token" in reload(gateway.http, 1)

    expected, flags = digests(undisturbed(album.file, "album", 4)), ("--token", "secret")
    album.file.write_text("pipelines: [")
    assert "nothing was reloaded" in reload(gateway.grpc, 1, *flags)
    assert "pipelines.yaml, line 1" in listed(gateway)["error"]
    assert "epoch_size" in listed(gateway, "typo")["error"]
    album.write(-1, missing=missing)
    shutil.copytree(album.folder / "photos", album.folder / "later")
    said = reload(gateway.grpc, 1, *flags)
    assert "album: failed, and stays at version" in said and "missing: added" in said
    for name in ("album", "missing"):
        with Loader(gateway.grpc, name, 4, token="secret") as loader:
            assert digests(loader) == expected
    album.write()
    assert "album: unchanged" in reload(gateway.grpc, 0, *flags) and not listed(gateway)["error"]


MARK = "import helper\ndef mark(sample, rng): return sample | {'mark': helper.MARK}\n"


def test_edits_to_code(fleet, album, project):
    project.folder = album.folder
    project.write("mine.py", MARK)
    project.write("helper.py", "MARK = 1")
    marked = album.entry(transforms=["mine:mark"])
    gateway = fleet.gateway(album.write(marked=marked))

    def marks(loader):
        return {int(mark) for batch in loader for mark in batch["mark"]}

    with Loader(gateway.grpc, "marked", 4) as old, Loader(gateway.grpc, "album", 4) as plain:
        assert marks(old) == {1} and len(digests(plain)) == 3
        album.add()
        for code in ("MARK = (", "import os; os._exit(3)"):
            project.write("helper.py", code)
            assert "marked: failed" in reload(gateway.grpc, 1)
            with Loader(gateway.grpc, "marked", 4, seed=len(code)) as meanwhile:
                assert marks(meanwhile) == {1}

        project.write("helper.py", "import time; open(__file__ + '.hangs', 'w'); time.sleep(1e6)")
        gateway.popen.send_signal(signal.SIGHUP)
        wait_until((album.folder / "helper.py.hangs").exists)
        project.write("helper.py", "MARK = 2")
        assert "its code was edited" in reload(gateway.grpc)
        with pytest.raises(Changed, match=r"cannot be kept: .*helper\.py was edited"):
            while marks(old) == {1}:
                pass
        with Loader(gateway.grpc, "marked", 4) as new:
            assert marks(new) == {2}
            # With no reload, a process that starts anew cannot have the code either.
            project.write("helper.py", "MARK = 3")
            for child in gateway.children():
                child.kill()
            with pytest.raises(Changed, match=r"cannot be kept: .*helper\.py was edited"):
                while marks(new) == {2}:
                    pass
        assert len(passes(plain, 10)) == 30


SLOW = """
import os, time
from batchwell_service.data.scanning import with_progress
from tests.harness.toy import Count

class Slow(Count):
    @classmethod
    def scan(cls, options, previous):
        waiting = iter(lambda: os.path.exists(__file__ + ".go"), True)
        for _ in with_progress(waiting, None, "Counting"):
            time.sleep(0.01)
        return super().scan(options, None)
"""


def test_a_long_scan_delays_no_other_pipeline_and_shows_its_progress(fleet, album, project):
    project.folder, go = album.folder, album.folder / "slow.py.go"
    project.write("slow.py", SLOW)
    slow = {"source": {"type": "slow:Slow"}, "recipe": {"type": "tests.harness.toy:Toy"}}
    gateway = fleet.gateway(
        write_pipelines(album.folder, slow=slow, album=album.entry()), wait=False
    )
    with Loader(gateway.grpc, "album", 4) as loader:
        assert len(digests(loader)) == 3
    with pytest.raises(Timeout, match="'slow' is being scanned"):
        len(Loader(gateway.grpc, "slow", 4, timeout=1))
    wait_until(lambda: "Counting" in listed(gateway, "slow")["scanning"])
    assert gateway.get("/readyz").status_code == 503
    go.touch()
    gateway.ready()

    go.unlink()
    album.add()
    command = fleet._own(Process([*BATCHWELL, "reload", gateway.grpc], fleet._log("reload")))
    command.await_log(r"scanning .*slow \(Counting: \d")
    wait_until(lambda: listed(gateway)["rows"] == 16)
    with Loader(gateway.grpc, "slow", 4) as loader:
        assert len(digests(loader)) == 13

    scans = [each for each in gateway.children() if each.nice() > psutil.Process().nice()]
    album.write()
    assert "slow: removed" in reload(gateway.grpc) and command.popen.wait() == 0
    assert scans and not any(map(is_running, scans))

    album.write(slow=slow)
    gateway.popen.send_signal(signal.SIGHUP)
    wait_until(lambda: listed(gateway, "slow")["scanning"])
    with pytest.raises(Timeout, match="'slow' is being scanned"):
        len(Loader(gateway.grpc, "slow", 4, timeout=0.2))
