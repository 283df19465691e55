"""What the scans of folders, shards and LMDBs have in common."""

import contextlib
import itertools

import pytest

from batchwell_service.data.index_cache import default_cache_dir
from batchwell_service.data.journal import Journal
from batchwell_service.data.storage import connection
from batchwell_service.data.storage.disk import DiskStore
from batchwell_service.sources import heads
from tests.harness.image_sets import open_source, png, sizes_of, tar_bytes, write_files, write_lmdb
from tests.harness.storage import WebServer, s3_error, use_endpoint

IMAGES = {f"{n}.png": png(n, 8 + n) for n in range(6)}


def write_set(kind, root, images):
    if kind == "lmdb":
        return write_lmdb(root, {name[:-4]: data for name, data in images.items()})
    files = [{name: data, f"{name}.txt": f"é{name}"} for name, data in images.items()]
    for n, sample in enumerate(files):
        write_files(root, sample if kind == "folder" else {f"{n}.tar": tar_bytes(sample)})
    return root


@pytest.mark.parametrize("kind", ["folder", "tar", "lmdb"])
def test_an_interrupted_scan_goes_on_where_it_was(tmp_path, monkeypatch, kind):
    expected = open_source(kind, write_set(kind, tmp_path / "copy", IMAGES)).index.content
    root, real, seen = write_set(kind, tmp_path / "set", IMAGES), heads.upright_size, []

    def interrupted(read, size):
        if read(size) == IMAGES["5.png"]:
            raise KeyboardInterrupt
        return real(read, size)

    monkeypatch.setattr(heads, "upright_size", interrupted)
    with pytest.raises(KeyboardInterrupt):
        open_source(kind, root)
    monkeypatch.setattr(heads, "upright_size", lambda r, n: seen.append(r(n)) or real(r, n))
    journals = set(default_cache_dir().rglob("*.journal"))
    assert open_source(kind, root).index.content == expected
    assert seen == [IMAGES["5.png"]]
    assert len(journals - set(default_cache_dir().rglob("*.journal"))) == 1


def test_after_an_outage_only_the_rest_and_what_changed_are_read(monkeypatch):
    monkeypatch.setattr(connection, "SCAN_PATIENCE", 0)
    with WebServer() as server:
        use_endpoint(monkeypatch, server.url)
        server.files = {f"outage/{name}": data for name, data in IMAGES.items()}
        server.before = lambda name: name.endswith("5.png") and s3_error(503, "SlowDown")
        with pytest.raises(OSError, match=r"5\.png: 503 .*SlowDown"):
            open_source("folder", "s3://outage")
        server.before, server.files["outage/1.png"] = lambda name: None, png(1, 30)
        server.requests.clear()
        assert sizes_of(open_source("folder", "s3://outage"))[:, 1].tolist() == [
            8,
            30,
            10,
            11,
            12,
            13,
        ]
    paths = [path.removeprefix("/outage/") for _, path in server.requests[1:]]
    assert sorted(paths[:2]) == ["1.png", "5.png"]
    assert sorted(paths[2:]) == list(IMAGES)  # for the checksum


def test_a_journal_keeps_its_whole_results_wherever_it_is_torn(tmp_path):
    def recalled(*results):
        with contextlib.closing(Journal(tmp_path / "journal")) as journal:
            return [journal.recall(2**64 - 1 - n, each.encode) for n, each in enumerate(results)]

    recalled("one", "two")
    whole = (tmp_path / "journal").read_bytes()
    for end, filling in itertools.product(range(len(whole)), (b"", b"\x01" * 64, bytes(64))):
        (tmp_path / "journal").write_bytes(whole[:end] + filling)
        expected = [b"one" if 2 * end >= len(whole) else b"1", b"2"]
        assert recalled("1", "2") == recalled("no", "no") == expected


@pytest.mark.parametrize("kind", ["folder", "tar", "lmdb"])
def test_heads_tell_pictures_of_one_size_apart(tmp_path, kind):
    first, second = (b"P6 100 100 255\n" + bytes([level]) * 30_000 for level in (1, 2))
    images = {"a.ppm": first, "b.ppm": second, "c.ppm": first[:-1] + b"!", "d.ppm": png()}
    found = open_source(kind, write_set(kind, tmp_path, images)).index["heads"]
    assert found.dtype == "uint32" and found[:3].tolist() == [1252094198, 3379956617, 1252094198]


def test_heads_cost_no_read_of_their_own_and_outlast_a_second_scan(tmp_path, monkeypatch):
    images = IMAGES | {"9.png": png(9, 640, 480)}
    read, real = [], DiskStore.read
    monkeypatch.setattr(DiskStore, "read", lambda *given: read.append(given[1]) or real(*given))
    before = open_source("folder", write_files(tmp_path, images)).index["heads"]
    after = open_source("folder", write_files(tmp_path, {"00.png": png(0, 8)})).index["heads"]
    assert sorted(read) == sorted(2 * [*images, "00.png"])  # once for the checksum
    assert after.tolist() == [before[0], *before]
