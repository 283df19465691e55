import codecs
import json
import logging
import os
import sys
import threading

import numpy as np
import pytest

from batchwell import BadSample
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.data import scanning
from batchwell_service.data.storage.disk import DiskStore
from batchwell_service.sources.files import MISSING, states_of
from batchwell_service.sources.folder.name_table import NameTable
from tests.harness.batches import open_pipeline, undisturbed
from tests.harness.image_sets import (
    WHITE,
    bgr,
    column,
    image_entry,
    jpeg,
    open_source,
    pattern,
    pixels_of,
    png,
    ppm,
    sizes_of,
    write_files,
)
from tests.harness.toy import write_pipelines
from tests.harness.vision import import_torchvision


def folder(path, files=(), **options):
    return open_source("folder", write_files(path, dict(files)), **options)


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def test_order_and_labels_are_torchvisions(tmp_path):
    names = ["a/z.png", "a/b/1.png", "a/b c/1.png", "a/b/c/1.png", "a/10.png", "a/9.png"]
    names += ["a b/1.png", "B/é.png", "B/Z.PNG", "a-1/1.png"]
    write_files(tmp_path / "elsewhere", {"1.png": png()})
    root = write_files(tmp_path / "set", dict.fromkeys(names, png()))
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    source, theirs = folder(root), import_torchvision().datasets.ImageFolder(root)
    assert source.set_facts()["classes"] == theirs.classes
    assert [str(root / path) for path in column(source, "path")] == [p for p, _ in theirs.samples]
    assert column(source, "label") == theirs.targets


def test_i4_junk_is_ignored_and_labels_are_unchanged(tmp_path):
    junk = [".DS_Store", "cat/._a.jpg", "__MACOSX/cat/a.jpg", "cat/Thumbs.db", ".git/a.jpg"]
    junk += ["cat/.ipynb_checkpoints/a.jpg", "@eaDir/a.jpg", "$Recycle.Bin/a.jpg", "#recycle/a.jpg"]
    source = folder(tmp_path, dict.fromkeys([*junk, "cat/A.JPG", "dog/b.jpeg"], jpeg()))
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    for each in (source, folder(tmp_path)):
        assert column(each, "path") == ["cat/A.JPG", "dog/b.jpeg"]
        assert (column(each, "label"), each.set_facts()["classes"], each.notices()) == (
            [0, 1],
            ["cat", "dog"],
            [],
        )


def test_i4_a_flat_folder_is_read(tmp_path):
    source = folder(tmp_path, {"b.png": png(1), "a.png": png(2), "logs/run.csv": ""})
    assert [source.fields(0), source.set_facts()["classes"]] == [{"path": "a.png", "label": 0}, []]
    assert np.array_equal(pixels_of(source, 1, WHITE), bgr(pattern(seed=1)))


def test_what_is_odd_about_a_folder_is_noticed(tmp_path):
    (tmp_path / "b").mkdir()
    source = folder(tmp_path, dict.fromkeys(["0.png", "a/1.png", "c/1.png", "c/2.HEIC"], png()))
    assert column(source, "label") == [0, 2, -1]
    empty, loose, unread = source.notices()
    assert "'b'" in empty and "label is -1" in loose and "1 .heic" in unread


def test_i1_unreadable_files_are_bad_samples_by_name(tmp_path):
    whole = jpeg(0, 320, 240)
    files = {"cut.jpg": whole[: len(whole) * 6 // 10], "empty.jpg": b"", "good.jpg": whole}
    (tmp_path / "link.jpg").symlink_to("nowhere")
    source = folder(tmp_path, files)
    assert sizes_of(source).tolist() == [[240, 320], [0, 0], [240, 320], [0, 0]]
    assert "'empty.jpg', 'link.jpg'" in source.notices()[0]
    for item, reason in ((0, "cut short"), (1, "empty"), (3, "missing")):
        with pytest.raises(BadSample, match=reason):
            pixels_of(source, item, WHITE)
    file = write_pipelines(tmp_path, photos=image_entry("folder", "."))
    (batch,) = undisturbed(file, "photos", 4, shuffle=False)
    assert batch["valid"].tolist() == [False, False, True, False]


def test_i2_a_turned_jpeg_is_upright_in_a_portrait_bucket(tmp_path):
    source = folder(tmp_path, {"a.jpg": jpeg(0, 96, 64, orientation=6)})
    assert sizes_of(source).tolist() == [[96, 64]]
    recipe = {"type": "buckets", "buckets": [[64, 96], [96, 64]]}
    file = write_pipelines(
        tmp_path, p={"source": {"type": "folder", "path": "."}, "recipe": recipe}
    )
    (batch,) = undisturbed(file, "p", 1, normalize=False, options={"augment": False})
    upright = np.rot90(np.asarray(pattern(96, 64)), -1)
    assert np.abs(batch["image"][0].transpose(1, 2, 0).astype(int) - upright).mean() < 4


def test_captions_come_from_files_beside_the_images(tmp_path):
    files = dict.fromkeys(["a.png", "b.v2.png", "c.png", "d.png", "e.png", "\u00e9.png"], png())
    files |= {"a.txt": "007", "a.caption": "long", "b.v2.caption": "two", "c.png.txt": "null"}
    files |= {"d.TXT": " x\u2028y \n", "e\u0301.txt": "accent"}
    source = folder(tmp_path, files)
    assert column(source, "caption") == ["007", "two", "null", "x\u2028y", "", "accent"]
    unread, bare = source.notices()
    assert "'a.caption', are not read" in unread
    assert bare == "1 of 6 images have no caption; theirs is empty"
    assert column(folder(tmp_path, caption_suffix=".caption"), "caption")[:3] == ["long", "two", ""]
    with pytest.raises(InvalidInput, match=r"no image has a \.tags file"):
        folder(tmp_path, caption_suffix="tags")


def test_metadata_gives_captions_and_carries_its_other_fields(tmp_path):
    first = {"file_name": ".\\a.png", "text": "one\u2028line", "score": 1.5, "index": 7}
    second = {"file_name": "b.png", "text": "other", "tags": ["x"], "label": 5}
    files = dict.fromkeys(["train/a.png", "train/b.png", "train/c.png"], png())
    files["train/metadata.jsonl"] = lines(first, second, {"file_name": "gone.png"}) + "\n"
    source = folder(tmp_path, files | {"train/b.txt": "mine"})
    assert source.fields(0) == {
        "path": "train/a.png",
        "label": -1,
        "caption": "one\u2028line",
        "score": 1.5,
        "tags": None,
        "metadata_index": 7,
    }
    assert column(source, "caption")[1:] == ["mine", ""]
    assert (column(source, "tags"), column(source, "label")) == ([None, ["x"], None], [-1, 5, -1])
    assert "'train/gone.png'" in source.notices()[0] and "'train/c.png'" in source.notices()[1]
    assert column(folder(tmp_path, caption_field="tags"), "caption") == ["", "x", ""]
    with pytest.raises(InvalidInput, match=r"no image has the field 'txt' \(found: .*text"):
        folder(tmp_path, caption_field="txt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"file_name": "a.png"}\n{"file_name": ', "line 2 is not JSON"),
        ("```json", "line 1 is not JSON .*near '```json'"),
        ("\n", "is empty"),
        ('["a.png"]', "line 1 is not a JSON object"),
        ('{"image": "a.png"}', "line 1 has no 'file_name'"),
        ('{"file_name": "a.png"}\n' * 2, "line 2 names 'a.png' a second time"),
        ('{"file_name": "/data/a.png"}', "names none of the images"),
        ('{"file_name": "a.png", "text": {}}', "line 1: 'text' is not text"),
    ],
)
def test_wrong_metadata_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(InvalidInput, match=f"metadata.jsonl,? {message}"):
        folder(tmp_path, {"a.png": png(), "metadata.jsonl": text})


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.rstrip().encode(),
    ],
)
def test_c1_text_as_editors_save_it_equals_the_clean_file(tmp_path, saved):
    metadata = lines({"file_name": "a.png"}, {"file_name": "b.png", "text": "猫"})
    texts, images = {"a.txt": "café\nau lait\n", "metadata.jsonl": metadata}, ["a.png", "b.png"]
    files = dict.fromkeys(images, png())
    clean = folder(tmp_path / "clean", files | texts)
    other = folder(tmp_path / "other", files | {name: saved(text) for name, text in texts.items()})
    assert column(other, "caption") == ["café\nau lait", "猫"]
    assert other.index.content == clean.index.content


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", b"\nit\x92s"), ("metadata.jsonl", b'\n{"file_name": "a.png", "text": "it\x92s"}')],
)
def test_c2_a_windows_quote_is_found_at_the_scan(tmp_path, name, content):
    with pytest.raises(InvalidInput, match=f"{name}, line 2: byte 0x92 .*'encoding'"):
        folder(tmp_path, {"a.png": png(), name: content})
    assert column(folder(tmp_path, encoding="cp1252"), "caption") == ["it\u2019s"]


def test_utf16_without_a_mark_is_not_taken_for_utf8(tmp_path):
    with pytest.raises(InvalidInput, match=r"a\.txt is not UTF-8 text.*'encoding'"):
        folder(tmp_path, {"a.png": png(), "a.txt": "a cat".encode("utf-16-le")})
    assert column(folder(tmp_path, encoding="utf-16-le"), "caption") == ["a cat"]


def test_several_folders_share_classes_and_repeat(tmp_path):
    write_files(
        tmp_path, {"one/dog/a.png": png(1), "two/cat/a.png": png(2), "two/dog/a.png": png(3)}
    )
    paths = ["one", {"path": "two", "repeats": 3}]
    file = write_pipelines(
        tmp_path, p=image_entry("folder", paths), q=image_entry("folder", paths, repeats=2)
    )
    source = open_pipeline(file, "p").source
    assert (column(source, "label"), column(source, "folder")) == ([1, 0, 1], [0, 1, 1])
    assert source.name(2) == str(tmp_path / "two/dog/a.png")
    assert np.array_equal(pixels_of(source, 2, WHITE), bgr(pattern(seed=3)))
    (batch,) = undisturbed(file, "p", 100)
    assert sorted(batch["path"]) == ["cat/a.png"] * 3 + ["dog/a.png"] * 4
    once, twice = (open_pipeline(file, name) for name in "pq")
    assert twice.source.index_columns["repeats"].tolist() == [2, 6, 6]
    assert once.source.index.file.name == twice.source.index.file.name
    assert once.default.plan_fingerprint != twice.default.plan_fingerprint
    assert str(tmp_path) not in json.dumps(source.options.portable())


def test_a_second_start_reads_only_what_changed(tmp_path, monkeypatch):
    root = tmp_path / "set"
    folder(root, {f"{n}.png": png(n) for n in range(49, 53)} | {"49.txt": "a", "50.txt": "b"})
    read, real = [], DiskStore.read
    monkeypatch.setattr(DiskStore, "read", lambda *given: read.append(given[1]) or real(*given))
    folder(root)
    assert read == []
    (root / "51.png").unlink()
    source = folder(root, {"0.png": png(0, 9, 7), "52.png": png(0, 5, 6), "50.txt": "edited"})
    for_heads, for_checksum = ["0.png", "50.png", "50.txt", "52.png"], ["0.png", "52.png"]
    assert sorted(read) == sorted(for_heads + for_checksum)
    assert sizes_of(source).tolist() == [[7, 9], [32, 48], [32, 48], [6, 5]]
    assert column(source, "caption") == ["", "a", "edited", ""]
    assert folder(root.rename(tmp_path / "moved")).index.content == source.index.content


def test_a_changed_file_a_deleted_one_and_a_lost_disk_are_told_apart(tmp_path):
    source = folder(tmp_path / "set", dict.fromkeys(["a.png", "b.png", "c.png"], png()))
    os.utime(tmp_path / "set/a.png", (1, 1))
    with pytest.raises(Changed, match=r"a\.png has changed"):
        pixels_of(source, 0, WHITE)
    (tmp_path / "set/b.png").unlink()
    with pytest.raises(BadSample, match="missing"):
        pixels_of(source, 1, WHITE)
    (tmp_path / "set").rename(tmp_path / "away")
    with pytest.raises(OSError, match="mounted"):
        pixels_of(source, 2, WHITE)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("absent", {}, "absent does not exist; correct the option 'path'"),
        (".", {}, r"holds no images \(only 1 .tar, 1 .yaml\); use 'type: tar'"),
        ([], {}, "at least one folder"),
        ([{"path": ".", "repeat": 2}], {}, "did you mean 'repeats'"),
        (".", {"repeats": 0}, "repeats is 0"),
        (".", {"encoding": "klingon"}, "should name a text encoding"),
        ("ftp://127.0.0.1/a", {}, "should begin with s3://"),
    ],
)
def test_wrong_options_are_refused(tmp_path, path, options, message):
    write_files(tmp_path, {"a.tar": ""})
    file = write_pipelines(tmp_path, p=image_entry("folder", path, **options))
    with pytest.raises(InvalidInput, match=message):
        open_pipeline(file, "p")


def test_a_slow_scan_shows_its_progress(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setattr(scanning, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(scanning, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO, "batchwell"):
        folder(tmp_path / "logged", {"a.png": png(), "b.png": png()})
    assert "Reading image headers: 2 of 2" in caplog.text
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    folder(tmp_path / "shown", {"a.png": png(), "b.png": png()})
    assert "Reading image headers" in capsys.readouterr().err


def test_slow_reads_of_a_scan_overlap_and_keep_their_order(monkeypatch):
    monkeypatch.setattr(scanning, "_SLOW_SECONDS", 0)
    together = threading.Barrier(2, timeout=20)

    def work(job):
        if job in (20, 60):
            together.wait()
        return -job

    assert list(scanning.in_parallel_if_slow(work, range(5000))) == list(range(0, -5000, -1))


def test_the_identity_that_checkpoints_hold_never_changes(tmp_path):
    files = {"cat/a.ppm": ppm(1), "cat/a.txt": "é", "dog/b.ppm": ppm(2)}
    files["metadata.jsonl"] = lines({"file_name": "dog/b.ppm", "text": "b", "score": 0.5})
    assert folder(tmp_path, files).index.identity == "ec839e00d3f5e119258c719652394725"


def described(path, *records):
    files = {f"{n}.png": png() for n in range(len(records))}
    named = (record | {"file_name": name} for name, record in zip(files, records, strict=True))
    return folder(path, files | {"metadata.jsonl": lines(*named)})


def test_captions_that_go_missing_are_noticed(tmp_path):
    (bare,) = described(tmp_path / "a", {"text": "x"}, {"score": 1}, {"text": ""}).notices()
    assert bare.startswith("2 of 3 images have no caption")
    (unnamed,) = described(tmp_path / "b", {"title": "x", "score": 1}).notices()
    assert "found: score, title" in unnamed and "'caption_field'" in unnamed
    (unread,) = folder(tmp_path / "c", {"a.png": png(), "metadata.json": "[]"}).notices()
    assert "'metadata.json', are not read" in unread


def test_a_whole_float_is_a_label_and_a_list_is_noticed(tmp_path):
    floats = described(tmp_path / "a", {"label": 3.0, "text": "x"}, {"label": float("nan")})
    assert json.dumps(column(floats, "label")) == "[3, -1]"
    (notice,) = described(tmp_path / "b", {"label": ["cat"], "text": "x"}).notices()
    assert "'metadata_label'" in notice


def test_ids_keep_one_type_and_huge_integers_reach_the_trainer(tmp_path):
    described(tmp_path / "a", {"image_id": 7, "hash": [2**64, 2**64 - 1, -(2**63) - 1]}, {})
    file = write_pipelines(tmp_path, p=image_entry("folder", "a"))
    first, second = undisturbed(file, "p", 1, shuffle=False)
    assert (first["image_id"].tolist(), second["image_id"].tolist()) == ([7], [-1])
    assert first["hash"] == [[str(2**64), 2**64 - 1, str(-(2**63) - 1)]]
    mixed = described(tmp_path / "b", {"image_id": 7}, {"image_id": 2**63}, {})
    assert column(mixed, "image_id") == ["7", str(2**63), None]


def test_of_caption_files_that_are_spelt_alike_the_plain_one_wins(tmp_path):
    captions = {"a.TXT": "no", "a.txt": "a", "a.Txt": "no", "b.Txt": "no", "b.TXT": "b"}
    source = folder(tmp_path, {"a.png": png(), "b.png": png(), **captions})
    assert column(source, "caption") == ["a", "b"]


def test_a_name_table_numbers_names_as_a_dict_does():
    names = [f"é\udc80/{number * 7 % 3001}" for number in range(5000)] + [""]
    table, numbers = NameTable(), {}
    assert list(map(table.add, names)) == [numbers.setdefault(n, len(numbers)) for n in names]
    assert [table[number] for number in range(len(table))] == list(numbers)
    assert list(map(table.find, [*numbers, "é"])) == [*numbers.values(), None]


def test_files_looked_at_together_are_as_each_alone(tmp_path):
    write_files(tmp_path, {"a": "1", "sub/b": "22"})
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "link").symlink_to("a")
    names = ["a", "sub/b", "link", "sub", "", "gone", "a/b", "loop", "x" * 300, f"{tmp_path}/a"]
    sizes, mtimes = states_of(DiskStore(tmp_path), names).T
    assert sizes.tolist() == [1, 2, 1] + [MISSING] * 7
    assert mtimes.tolist() == [(tmp_path / n).stat().st_mtime_ns for n in names[:3]] + [0] * 7
    assert states_of(DiskStore(tmp_path / "gone"), ["a"]).T[0].tolist() == [MISSING]


def test_a_gap_that_pandas_wrote_as_nan_is_no_caption(tmp_path):
    texts = {"a.png": float("nan"), "b.png": "one\r\ntwo", "c.png": "nan"}
    metadata = lines(*({"file_name": name, "text": text} for name, text in texts.items()))
    source = folder(tmp_path, dict.fromkeys(texts, png()) | {"metadata.jsonl": metadata})
    assert source.fields(0) == {"path": "a.png", "label": 0, "caption": ""}
    assert column(source, "caption")[1:] == ["one\ntwo", "nan"]
    assert source.notices() == ["1 of 3 images have no caption; theirs is empty"]


@pytest.mark.parametrize(
    "name",
    [
        *("a.txt.txt", "A.txt", "captions/a.txt"),
        *("Metadata.jsonl", "metadata.json", "metadata.jsonl.txt"),
    ],
)
def test_captions_that_reach_no_image_are_noticed(tmp_path, name):
    source = folder(tmp_path, {"a.png": png(), name: "a cat", "README.txt": "a set"})
    assert f"files, such as {name!r}" in source.notices()[0]
    assert source.notices()[0].startswith("1 ")
    (tmp_path / name).unlink()
    assert folder(tmp_path).notices() == []


def test_no_field_is_lost_to_a_name_that_is_taken(tmp_path):
    source = described(tmp_path, {"index": 1, "metadata_index": 2, "label": 3, "metadata_label": 4})
    expected = {"metadata_metadata_index": 1, "metadata_index": 2, "label": 3, "metadata_label": 4}
    assert source.fields(0) == {"path": "0.png", **expected}


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"a.json": '{"caption": "b"}', "settings.json": "{}"}, "1 files beside images"),
        ({"a.txt": "a", "a.caption": "b"}, "such as 'a.caption', are not read"),
        ({"a.txt": "a", "a.png.txt": "b"}, "such as 'a.txt', are not read"),
        ({"a.txt": "a", "metadata.jsonl": '{"file_name": "a.png", "text": "b"}'}, "and another"),
    ],
)
def test_a_caption_that_is_left_unread_is_noticed(tmp_path, texts, expected):
    (notice,) = open_source("folder", write_files(tmp_path, {"a.png": png()} | texts)).notices()
    assert expected in notice
