import os
import pickle

import cv2
import numpy as np
import pytest

from batchwell import BadSample
from batchwell.wire.errors import Changed, InvalidInput
from tests.harness.image_sets import (
    WHITE,
    bgr,
    column,
    open_source,
    pattern,
    pixels_of,
    png,
    ppm,
    sizes_of,
    write_files,
    write_lmdb,
)


def test_i9_a_read_only_folder_is_read_and_nothing_is_written(tmp_path):
    root = write_lmdb(tmp_path / "set.lmdb", {"b c": png(1), "a.v2": png(2, 9, 7)})
    (root / "lock.mdb").unlink()
    for path in (*root.iterdir(), root):
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (*root.iterdir(), root)}
    sources = [open_source("lmdb", path) for path in (f"{root}/", root / "data.mdb")]
    for source in sources:
        assert column(source, "path") == ["b c", "a.v2"]
        assert sizes_of(source).tolist() == [[32, 48], [7, 9]]
        assert np.array_equal(pixels_of(source, 1, WHITE), bgr(pattern(9, 7, 2)))
    assert {path: path.stat().st_mtime_ns for path in (*root.iterdir(), root)} == before
    root.chmod(0o755)


def test_meta_info_is_read_as_people_save_it(tmp_path):
    write_lmdb(tmp_path, {"a (1)": png(), "b.png": png(), "c.v2": png(), "unlisted": png()})
    text = "a (1).png (32, 48, 3) 1\r\nb.png\t(32,48)\r\n\r\nc.v2\r\ngone.png (1,1,3) 1"
    source = open_source("lmdb", write_files(tmp_path, {"meta_info.txt": text.encode("utf-16")}))
    assert column(source, "path") == ["a (1)", "b.png", "c.v2", "gone"]
    assert "1 lines of meta_info.txt, such as 'gone.png', name no key" in source.notices()[0]
    with pytest.raises(BadSample, match="no such key"):
        pixels_of(source, 3, WHITE)


def test_titles_odd_spacing_and_accents_in_meta_info_change_no_row(tmp_path):
    values = {"a": png(), "caf\u00e9": png(), "c": png()}
    clean = open_source("lmdb", write_lmdb(tmp_path, values))
    text = "# Exported today\na.png ( 32 , 48 ,3 ) 1\ncafe\u0301.png (32;48;3) 1,\nc.png (2.0\t3) 1"
    source = open_source("lmdb", write_files(tmp_path, {"meta_info.txt": text}))
    assert source.index.identity == clean.index.identity
    (notice,) = source.notices()
    assert "such as '# Exported today', hold no image" in notice


def test_without_meta_info_every_key_with_an_image_is_used(tmp_path):
    source = open_source("lmdb", write_lmdb(tmp_path, {"b": png(), "a": png(), "n": b"2"}, False))
    assert column(source, "path") == ["a", "b"]
    assert source.notices() == ["1 keys, such as 'n', hold no image: left out"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "data.mdb").unlink(), "does not exist"),
        (lambda root: write_files(root, {"data.mdb": "text" * 9000}), "is not an LMDB"),
        (lambda root: write_files(root, {"data.mdb": ""}), "is not an LMDB"),
        (lambda root: os.truncate(root / "data.mdb", 5 * 4096), "is cut short"),
        (lambda root: write_files(root, {"meta_info.txt": "x.png"}), "none of the keys"),
        (lambda root: write_files(root, {"meta_info.txt": "\n"}), "lists no images"),
        (lambda root: write_lmdb(root, {"a": pickle.dumps([1])}), "no value that is an image"),
    ],
)
def test_what_is_no_image_lmdb_is_refused(tmp_path, spoil, message):
    spoil(write_lmdb(tmp_path, {"a": png(0, 640, 480)}))
    with pytest.raises(InvalidInput, match=message):
        open_source("lmdb", tmp_path)


def test_a_url_is_refused_with_the_reason():
    with pytest.raises(InvalidInput, match="only local files"):
        open_source("lmdb", "http://127.0.0.1/set.lmdb")


def test_a_replaced_database_ends_old_readers_and_is_scanned_again(tmp_path):
    root = write_lmdb(tmp_path / "set", {"a": png(1)})
    before = open_source("lmdb", root)
    assert before.read(0) == png(1)
    root.rename(tmp_path / "old")
    with pytest.raises(OSError, match="is gone"):
        before.read(0)
    write_lmdb(tmp_path / "new", {"a": png(2)}).rename(root)
    with pytest.raises(Changed):
        before.read(0)
    assert open_source("lmdb", root).read(0) == png(2)


@pytest.mark.parametrize("name", ["basicsr/gt", "basicsr/lq", "gfpgan/ffhq_gt"])
def test_published_lmdbs_equal_their_files(data, name):
    source = open_source("lmdb", data / f"lmdb/{name}.lmdb")
    files = sorted((data / "lmdb" / name.replace("ffhq_", "")).iterdir())
    assert column(source, "path") == [file.stem for file in files]
    for item, file in enumerate(files):
        expected = cv2.imread(str(file))
        assert np.array_equal(pixels_of(source, item, WHITE), expected)
        assert tuple(sizes_of(source)[item]) == expected.shape[:2]


def test_the_identity_that_checkpoints_hold_never_changes(tmp_path):
    source = open_source("lmdb", write_lmdb(tmp_path, {"b": ppm(1), "é": ppm(2)}))
    assert source.index.identity == "858b56be64dd4d856c9c8b34735b3ca7"


def test_keys_that_are_listed_twice_or_never_are_named(tmp_path):
    write_lmdb(tmp_path, dict.fromkeys("abc", png()))
    write_files(tmp_path, {"meta_info.txt": "a.png (1,2,3) 1\nb.png\na.png\na\n"})
    source = open_source("lmdb", tmp_path)
    repeated, unlisted = source.notices()
    assert column(source, "path") == list("abaa")
    assert "1 keys more than once, such as 'a' (3 times)" in repeated
    assert "1 keys, such as 'c', are not in meta_info.txt" in unlisted
