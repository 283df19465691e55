import os
import shutil

import numpy as np
import pytest

from batchwell import Loader
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.data.index_cache import default_cache_dir
from batchwell_service.sources import checksums
from tests.harness.batches import digests
from tests.harness.image_sets import encoded, jpeg, pattern, write_files
from tests.harness.processes import free_port
from tests.harness.storage import BUCKET, WebServer, use_endpoint
from tests.harness.tables import IMAGE, Served, hugging_face, table, write_table

PICTURES = [jpeg(n, 300 if n % 3 else 48, 200, orientation=6 if n == 4 else None) for n in range(7)]
BUCKETS = {"type": "buckets", "buckets": [[16, 8], [8, 16]], "crop": "center"}


def plain_column():
    import pyarrow as pa

    return pa.table({"kind": pa.array(list("abababa")).dictionary_encode(), "jpg": PICTURES})


@pytest.mark.parametrize("recipe", [IMAGE, BUCKETS], ids=["image", "buckets"])
@pytest.mark.parametrize(
    ("name", "make", "settings"),
    [
        ("a.parquet", lambda: hugging_face(PICTURES), {"rows": 3}),
        ("a.parquet", plain_column, {"compression": "zstd", "write_statistics": False}),
        ("a.arrow", lambda: hugging_face(PICTURES), {"rows": 3}),
        ("a.feather", plain_column, {"rows": 4}),
    ],
)
def test_pictures_inside_a_table_equal_a_folders(tmp_path, recipe, name, make, settings):
    write_files(tmp_path / "set", {f"{n}.jpg": each for n, each in enumerate(PICTURES)})
    expected = Served(tmp_path, {"type": "folder", "path": "set"}, recipe).batches(2)
    write_table(tmp_path / name, make(), **settings)
    found = table(tmp_path, name, recipe).batches(2)
    assert digests(each["image"] for each in found) == digests(each["image"] for each in expected)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_row_may_have_bytes_or_a_path_or_neither(tmp_path, name):
    write_files(tmp_path, {"beside.jpg": PICTURES[1]})
    rows = hugging_face(
        [PICTURES[1], None, None, b"junk"], names=[None, "beside.jpg", None, "x.jpg"]
    )
    write_table(tmp_path / name, rows)
    for recipe in (IMAGE, BUCKETS):
        batch = table(tmp_path, name, recipe).batch()
        assert batch["valid"] == [True, True, False, False]
        assert batch["path"][:2] == [f"{name}, row 1", "beside.jpg"]
        assert np.array_equal(*batch["image"][:2])


def test_a_second_column_of_pictures_is_named_and_compressed_arrow_refused(tmp_path):
    rows = hugging_face(PICTURES, mask=hugging_face(PICTURES)["image"], caption=[["a", "b"]] * 7)
    served = table(tmp_path, write_table(tmp_path / "a.parquet", rows).name)
    assert "the pictures in 'mask' are not read" in served.notices
    assert "mask" not in served.batch() and set(served.batch()["caption"]) == {"a", "b"}
    write_table(tmp_path / "a.feather", plain_column(), compression="lz4")
    with pytest.raises(InvalidInput, match="is compressed"):
        table(tmp_path, "a.feather")


def unpacked_bytes(cache):
    states = (path.stat() for path in (cache / "unpacked").glob("*/*"))
    return sum(min(each.st_size, 512 * each.st_blocks) for each in states)  # a draft has holes


def test_unpacked_pictures_follow_the_file_and_come_back_when_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    path = write_table(tmp_path / "a.parquet", hugging_face(PICTURES), rows=2)
    source = table(tmp_path, path.name).pipeline.source
    held = unpacked_bytes(default_cache_dir())
    shutil.rmtree(tmp_path / "cache")
    assert source.read(5) == PICTURES[5]
    write_table(path, hugging_face(PICTURES[::-1]), rows=2)
    os.utime(path, (1, 1))
    with pytest.raises(Changed, match=r"a\.parquet has changed"):
        source.read(0)
    assert table(tmp_path, path.name).pipeline.source.read(5) == PICTURES[1]
    assert unpacked_bytes(default_cache_dir()) == held


def test_a_disk_that_is_too_small_is_refused_at_the_start(tmp_path, monkeypatch):
    write_table(tmp_path / "a.parquet", hugging_face(PICTURES), rows=1)
    with pytest.raises(InvalidInput, match="'max_disk' must hold 3 row groups"):
        table(tmp_path, "a.parquet", max_disk="10kB")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InvalidInput, match="--cache-dir, or give the source a 'max_disk'"):
        table(tmp_path, "a.parquet")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Holds 30 row groups of 8 pictures in two files, and counts the bytes that it sends."""
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "cache"))
    pictures = [encoded(pattern(*((96, 64) if n % 9 else (64, 96)), n), "BMP") for n in range(240)]
    with WebServer() as server:
        use_endpoint(monkeypatch, server.url)
        server.files, server.sent_bytes = {}, 0

        def count(headers):
            first, _, last = headers.get("Range", "bytes=0--1")[6:].partition("-")
            server.sent_bytes += int(last) + 1 - int(first)

        server.refusal = count
        for part in range(2):
            rows = hugging_face(pictures[part::2], number=list(range(part, 240, 2)))
            path = write_table(tmp_path / "a.parquet", rows, rows=8, compression="none")
            server.files[f"{BUCKET}/set/{part}.parquet"] = path.read_bytes()
        yield server


@pytest.mark.parametrize("recipe", [IMAGE, BUCKETS], ids=["image", "buckets"])
@pytest.mark.parametrize("max_disk", [None, 1_500_000])
def test_a_shuffled_epoch_fetches_each_byte_about_once(tmp_path, bucket, recipe, max_disk):
    served = table(tmp_path, f"s3://{BUCKET}/set", recipe, max_disk=max_disk)
    size, orders = sum(map(len, bucket.files.values())), []
    with Loader(served.file, "it", 4, workers=2, prefetch=0) as loader:
        len(loader)
        bucket.sent_bytes = 0
        for _ in range(2):
            orders.append([])
            for batch in loader:
                orders[-1] += [
                    n for n, ok in zip(batch["number"], batch["valid"], strict=True) if ok
                ]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(240)) and orders[0] != orders[1]
    assert unpacked_bytes(tmp_path / "cache") <= (max_disk or 1.01 * size)
    assert bucket.sent_bytes <= (2 * 1.2 * size if max_disk else 0)


def test_a_start_reads_a_web_servers_parquet_by_range(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(checksums, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(checksums, "_WINDOWS", 16)
    served = table(tmp_path, f"{bucket.url}/{BUCKET}/set/{{0..1}}.parquet")
    assert sorted(served.batch()["number"]) == list(range(240))
    assert bucket.sent_bytes < 1.2 * sum(map(len, bucket.files.values()))


def test_a_table_and_its_pictures_may_lie_in_a_bucket(tmp_path, monkeypatch):
    use_endpoint(monkeypatch, f"http://127.0.0.1:{free_port()}")
    files = {
        "set/a.csv": b"id,label\n0,cat\n1,dog\n",
        "set/img/0.jpg": PICTURES[0],
        "set/img/1.jpg": PICTURES[1],
    }
    files["set/a.arrow"] = write_table(
        tmp_path / "a.arrow", hugging_face(PICTURES), rows=3
    ).read_bytes()
    write_files(tmp_path, files)
    with WebServer() as server:
        use_endpoint(monkeypatch, server.url)
        server.files |= {f"{BUCKET}/{name}": data for name, data in files.items()}
        for name, images in (("a.csv", "/img"), ("a.arrow", "")):
            here, there = (
                digests(table(tmp_path, f"{root}/{name}", images=root + images).batches())
                for root in ("set", f"s3://{BUCKET}/set")
            )
            assert here == there
