"""What only large sets do: scans in several processes, and remote shards read by range."""

import io
import os
import threading
import time

import numpy as np
import psutil
import pytest

from batchwell.wire.errors import InvalidInput
from batchwell_service.data import scan_processes
from batchwell_service.data.storage import open_store
from batchwell_service.sources import checksums
from batchwell_service.sources.tar import scan as tar_scan
from batchwell_service.sources.tar.members import members_of
from batchwell_service.sources.tar.skipping import SkippingFile
from tests.harness.batches import open_pipeline
from tests.harness.image_sets import image_entry, jpeg, open_source, png, tar_bytes, write_files
from tests.harness.processes import is_running, wait_until
from tests.harness.storage import WebServer, use_endpoint
from tests.harness.toy import write_pipelines
from tests.sources.test_content import write_set

FILES = {f"{n % 3}/{n}.png": png(n, 20 + n) for n in range(12)}
FILES |= {"0/0.txt": "a caption", os.fsdecode(b"1/caf\xe9.jpg"): jpeg(orientation=6)}


@pytest.fixture
def spread(monkeypatch, tmp_path):
    """Makes any set a large one, on three cores. Gives the list of the processes that start."""
    started, start_child = [], scan_processes.start_child

    def noted(*arguments):
        process, channel = start_child(*arguments)
        started.append(psutil.Process(process.pid))
        return process, channel

    def spread():
        monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "another cache"))
        monkeypatch.setattr(tar_scan, "_LEAST_FOR_PROCESSES", 0)
        monkeypatch.setattr(scan_processes, "_FILES_FOR_A_PROCESS", 1)
        monkeypatch.setattr(scan_processes, "_FILES_AT_ONCE", 2)
        monkeypatch.setattr(scan_processes, "_BYTES_FOR_A_PROCESS", 1)
        monkeypatch.setattr(scan_processes, "usable_cores", lambda: 3)
        monkeypatch.setattr(scan_processes, "start_child", noted)
        return started

    return spread


@pytest.mark.parametrize("kind", ["folder", "tar", "table", "yolo"])
def test_processes_make_the_very_index_that_one_does(tmp_path, spread, kind):
    shards = {f"{n}.tar": tar_bytes(FILES, errors="surrogateescape") for n in range(4)}
    write_files(tmp_path / "set", shards if kind == "tar" else FILES)
    (tmp_path / "set/rows.csv").write_text("\n".join(["file", *list(FILES)[:12]]))
    entry = image_entry(kind, "set/rows.csv" if kind == "table" else "set")
    file = write_set(tmp_path, kind, 9) if kind == "yolo" else write_pipelines(tmp_path, it=entry)
    alone, started = open_pipeline(file, "it"), spread()
    assert open_pipeline(file, "it").queue == alone.queue
    assert len(started) >= 2 and not any(map(is_running, started))


def test_a_mistake_that_a_process_meets_keeps_its_words(tmp_path, spread):
    write_files(tmp_path / "set", {"0.tar": tar_bytes({"a.png": png()}), "1.tar": b"x" * 999})
    started = spread()
    with pytest.raises(InvalidInput, match=r"1\.tar is cut short, damaged or not a tar"):
        open_source("tar", tmp_path / "set")
    assert started and not any(map(is_running, started))


def test_after_a_lost_process_the_scan_goes_on_where_it_was(tmp_path, spread, monkeypatch):
    started = spread()
    monkeypatch.setattr(checksums, "windows_of", lambda sizes: [])

    def kill_at_the_last(name):
        if name == "set/9.png":
            (journal,) = tmp_path.glob("*/indexes/*.journal")
            wait_until(lambda: journal.stat().st_size == 8 * 32, "the other eight to be noted")
            for process in started:
                process.kill()

    with WebServer() as web:
        use_endpoint(monkeypatch, web.url)
        web.files, web.before = {f"set/{n}.png": png(n) for n in range(10)}, kill_at_the_last
        with pytest.raises(OSError, match="a process of the scan has ended"):
            open_source("folder", "s3://set")
        web.before, web.requests = lambda name: None, []
        assert len(open_source("folder", "s3://set")) == 10
    assert {path for _, path in web.requests if ".png" in path} == {"/set/8.png", "/set/9.png"}


def test_a_slow_disk_is_asked_for_many_files_at_once(tmp_path, monkeypatch):
    write_files(tmp_path, {f"set/{n}": "x" * n for n in range(400)})
    threads, stat = set(), os.stat

    def slow(*arguments, **settings):
        threads.add(threading.get_ident())
        time.sleep(2e-4)
        return stat(*arguments, **settings)

    monkeypatch.setattr(os, "stat", slow)
    ((_, files),) = open_store(tmp_path / "set").walk()
    assert list(map(int, files.names())) == list(files.sizes) and len(files.sizes) == 400
    assert len(threads) > 1


class Link(io.BytesIO):
    """A server's file, with a clock that its requests move."""

    def __init__(self, data, latency, bytes_a_second):
        super().__init__(data)
        self.now, self.sent, self._costs = 0.0, [], (latency, bytes_a_second)

    def read(self, length):
        self.sent.append(len(data := super().read(length)))
        self.now += self._costs[0] + len(data) / self._costs[1]
        return data


@pytest.mark.parametrize(
    ("kilobytes", "latency", "is_by_range"),
    [(10, 0.03, False), (300, 0.03, False), (300, 0.0005, True), (2000, 0.03, True)],
)
def test_a_shard_is_read_by_range_where_that_is_cheaper(kilobytes, latency, is_by_range):
    files, count = {}, min(40_000 // kilobytes, 1000)
    for n in range(count):
        files |= {f"{n}.jpg": b"%05d" % n * (kilobytes * 200), f"{n}.txt": str(n).encode()}
    link = Link(data := tar_bytes(files), latency, 100e6)
    file = SkippingFile(link, lambda: link.now)
    heads = {
        it.name: it.read(file, min(it.size, 1 << 14)) for it in members_of(file, len(data), "")
    }
    assert heads == {name: content[: 1 << 14] for name, content in files.items()}
    if is_by_range:
        assert sum(link.sent) < len(data) / 5 and len(link.sent) <= count + 3
    else:
        assert len(link.sent) <= len(data) / (4 << 20) + 3


def test_any_reads_and_skips_give_the_files_bytes():
    random = np.random.default_rng(0)
    data, at = random.bytes(24 << 20), 0
    file = SkippingFile(io.BytesIO(data))
    for skip, length in (2 ** random.uniform(0, 22.5, (200, 2))).astype(int).tolist():
        at = file.seek((at + (skip if skip % 4 else -skip)) % (len(data) + 9))
        assert file.read(length) == data[at : at + length]
        at = file.tell()


def test_large_pictures_in_a_remote_shard_are_not_downloaded(tmp_path):
    files = {f"{n}.jpg": jpeg(n, 30 + n) + bytes(5 << 20) for n in range(8)}
    local = open_source("tar", write_files(tmp_path, {"0.tar": tar_bytes(files)}))
    with WebServer() as web:
        web.files, spans = {"0.tar": (tmp_path / "0.tar").read_bytes()}, []
        web.refusal = lambda headers: spans.append(headers.get("Range", "=0-0").partition("=")[2])
        options = local.options.parse({"path": f"{web.url}/0.tar"}, "tar")
        assert type(local).scan(options, None).identity == local.index.identity
    asked = sum(int(end) - int(start) for start, end in (each.split("-") for each in spans))
    assert asked < len(web.files["0.tar"]) / 100
