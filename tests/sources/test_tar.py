import os
import tarfile

import numpy as np
import pytest

from batchwell import BadSample
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.data.reader import ReadLog
from batchwell_service.data.storage.disk import DiskStore
from tests.harness.batches import undisturbed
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
    tar_bytes,
    write_files,
)
from tests.harness.toy import write_pipelines

TWO = tar_bytes({"a.png": png(), "b.png": png()})
SECOND_HEADER = TWO.index(b"b.png")


def shard(folder, files, **options):
    content = files if isinstance(files, bytes) else tar_bytes(files)
    return open_source("tar", write_files(folder, {"0.tar": content}) / "0.tar", **options)


def test_i8_members_are_paired_by_key_in_any_order(tmp_path):
    files = {"b.cls": "7\n", "a.png": png(1), "b.png": png(2, 9, 7), "a.txt": "A", "b.txt": "B"}
    source = shard(tmp_path, files | {"a.json": '{"caption": "other", "url": "u"}', "._a.png": ""})
    assert [source.fields(0), source.fields(1)] == [
        {"path": "a.png", "shard": "0.tar", "caption": "A", "label": -1, "url": "u"},
        {"path": "b.png", "shard": "0.tar", "caption": "B", "label": 7, "url": None},
    ]
    assert sizes_of(source).tolist() == [[32, 48], [7, 9]]
    source.item_reader.log = log = ReadLog()
    assert np.array_equal(pixels_of(source, 1, WHITE), bgr(pattern(9, 7, 2)))
    assert [digest[:2] for digest in log.digests] == [("members", 1)]


def test_i8_one_tar_gives_two_ranks_equal_steps(tmp_path):
    names = [f"{n}.png" for n in range(5)]
    write_files(tmp_path, {"0.tar": tar_bytes(dict.fromkeys(names, png()))})
    file = write_pipelines(tmp_path, p=image_entry("tar", "0.tar"))
    ranks = [list(undisturbed(file, "p", 2, rank=rank, world_size=2)) for rank in (0, 1)]
    assert len(ranks[0]) == len(ranks[1]) == 2
    seen = [np.array(batch["path"])[batch["valid"]] for batch in ranks[0] + ranks[1]]
    assert sorted(np.concatenate(seen)) == names


def test_i8_a_tar_without_images_is_refused_with_its_suffixes(tmp_path):
    with pytest.raises(InvalidInput, match=r"found: 2 \.npy, 1 \.img.*'image_suffix'"):
        shard(tmp_path, {"a.npy": "", "b.npy": "", "a.img": png()})
    assert len(open_source("tar", tmp_path, image_suffix="img")) == 1


def test_dots_in_names_neither_lose_samples_nor_add_masks(tmp_path):
    images = ["a.png", "a.jpg", "a.depth.png", "v1.2/1.5.jpg", "v1.2/1.6.jpg", "a.v2.jpg"]
    texts = {"a.txt": "a", "v1.2/1.5.txt": "five", "v1.2/1.6.TXT": "six", "a.v2.txt": "again"}
    source = shard(tmp_path, dict.fromkeys(images, jpeg()) | texts)
    assert column(source, "path") == ["a.jpg", *images[3:]]
    assert column(source, "caption") == ["a", "five", "six", "again"]
    assert source.notices()[0].startswith("2 images, such as 'a.depth.png', share their key")
    depth = open_source("tar", tmp_path, image_suffix="depth.png")
    assert (column(depth, "path"), column(depth, "caption")) == (["a.depth.png"], ["a"])


@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_packed_folder_with_long_names_and_links_is_read(tmp_path, dialect):
    name = "é" * 100 + ".png"
    root = write_files(tmp_path / "set", {name: png(3)})
    os.link(root / name, root / "ü.png")
    (root / "ÿ.png").symlink_to(name)
    with tarfile.open(tmp_path / "0.tar", "w", format=dialect) as archive:
        archive.add(root, ".")
    source = open_source("tar", tmp_path)
    assert column(source, "path") == [name, "ü.png", "ÿ.png"]
    assert {source.read(item) for item in range(3)} == {png(3)}


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("", ["09.tar", "10.tar", "11.tar", "more/12.tar"]),
        ("*.tar", ["09.tar", "10.tar", "11.tar"]),
        ("**/1[02].tar", ["10.tar", "more/12.tar"]),
        ("{09..10}.tar", ["09.tar", "10.tar"]),
        ("{11,more/*}.tar", ["11.tar", "more/12.tar"]),
    ],
)
def test_a_path_names_shards_in_the_usual_ways(tmp_path, path, found):
    names = ["11.tar", "10.tar", "09.tar", "more/12.tar", "._10.tar"]
    root = write_files(tmp_path / "set [v2]", dict.fromkeys(names, tar_bytes({"a.png": png()})))
    assert column(open_source("tar", f"{root}/{path}"), "shard") == found


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("x*.tar", r"no file matches .*x\*\.tar"),
        ("{0..1}.tar", r"1\.tar does not exist"),
        ("{0..999999999999}.tar", "over 200,000 shards"),
    ],
)
def test_a_path_that_misses_is_refused(tmp_path, path, message):
    with pytest.raises(InvalidInput, match=message):
        open_source("tar", write_files(tmp_path, {"0.tar": TWO}) / path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short"),
        (TWO[:SECOND_HEADER], "cut short"),
        (TWO[: SECOND_HEADER + 100], "cut short"),
        (TWO[: SECOND_HEADER + 600], "cut short"),
        (TWO.replace(b"b.png", b"c.png"), "damaged"),
        (TWO + TWO, "several tar files"),
        (tar_bytes({"a.png": png()}, mode="w:gz"), "is compressed"),
        (tar_bytes({"a.png": png(), "a.txt": b"it\x92s"}), r"a\.txt, line 1: .*'encoding'"),
        (tar_bytes({"a.png": png(), "a.cls": "cat"}), "whole number"),
        (tar_bytes({"a.png": png(), "a.cls": "3.5"}), "whole number"),
        (tar_bytes({"a.png": png(1), "./a.png": png(2)}), "two different images named 'a.png'"),
    ],
    ids=range(11),
)
def test_a_shard_that_cannot_be_read_whole_is_refused(tmp_path, content, message):
    with pytest.raises(InvalidInput, match=rf"0\.tar.*{message}"):
        shard(tmp_path, content)


def test_only_new_and_changed_shards_are_read_again(tmp_path, monkeypatch):
    def content(n):
        return tar_bytes({f"{n}.png": png(n, 8 + n), f"{n}.txt": "x" * n, f"{n}.json": '{"a": 1}'})

    root = write_files(tmp_path / "set", {f"{n}.tar": content(n) for n in (1, 2, 3, 4)})
    before = open_source("tar", root)
    opened, real = [], DiskStore.open
    monkeypatch.setattr(DiskStore, "open", lambda *given: opened.append(given[1]) or real(*given))
    open_source("tar", root)
    write_files(root, {"0.tar": tar_bytes({"notes": ""}), "2.tar": content(7)})
    (root / "3.tar").unlink()
    after = open_source("tar", root)
    assert sorted(opened) == ["0.tar", "2.tar"]
    assert [after.name(n) for n in range(3)] == ["1.tar/1.png", "2.tar/7.png", "4.tar/4.png"]
    with pytest.raises(Changed):
        before.read(1)
    with pytest.raises(BadSample, match="missing"):
        before.read(2)
    assert open_source("tar", root.rename(tmp_path / "new")).index.content == after.index.content


def test_the_identity_that_checkpoints_hold_never_changes(tmp_path):
    source = shard(tmp_path, {"a.ppm": ppm(1), "a.txt": "é", "b.ppm": ppm(2), "b.cls": "3"})
    assert source.index.identity == "94d5e017a197b46eab4ebac9e73a244b"


@pytest.mark.parametrize(
    ("images", "texts", "expected"),
    [
        (["a.rgb.jpg", "a.depth.png"], {}, "'image_suffix'"),
        (["a.png"], {"a.coarse.cls": "1", "a.fine.cls": "7", "a.txt": "a"}, "several .cls"),
        (["a.png", "b.HEIC"], {}, "left out (1 .heic)"),
        (["1.png"], {"1.5.txt": "another's"}, "such as '1.5.txt', belong to no row"),
        (["a.png"], {"a.url.txt": "u"}, "found: url"),
        (["a.png"], {"a.txt": "a", "a.json": '{"text": "b"}'}, "one caption in a file and another"),
        (["a.png"], {"metadata.jsonl": "{}"}, "'metadata.jsonl' is not read"),
        (["a.png", "b.png"], {"a.txt": "a", "b.cls": "1"}, "1 of 2 images have no caption"),
        (["a.png"], {"a.json": '{"title": "a"}'}, "found: title"),
        (["a.png"], {"a.npy": ""}, "such as 'a.npy', are of kinds that are not read"),
        (["a.png"], {"a.txt": "a", "a.caption": "b"}, "such as 'a.caption', are not read"),
        (["a.png"], {"a.png.json": "{}", "a.json": "{}"}, "such as 'a.json', are not read"),
        (["a.png"], {"a.cls": "1", "a.json": '{"label": 2}'}, "'a.cls', replace another 'label'"),
    ],
)
def test_what_may_be_misread_in_a_shard_is_noticed(tmp_path, images, texts, expected):
    (notice,) = shard(tmp_path, dict.fromkeys(images, png()) | texts).notices()
    assert expected in notice


def test_folders_with_labels_need_no_notice(tmp_path):
    files = {"cat/a.png": png(), "cat/a.cls": "0", "dog/a.png": png(), "dog/a.cls": "1"}
    assert shard(tmp_path, files).notices() == []


def rows_of(folder, files, *keys, **options):
    """`files` has None for each picture."""
    source = shard(folder, {name: text or png() for name, text in files.items()}, **options)
    return [tuple(map(source.fields(n).get, ("path", *keys))) for n in range(len(source))]


@pytest.mark.parametrize("name", ["22.05.png", "22.05.jpg", "22.v2.png", "22.old.copy.png"])
@pytest.mark.parametrize(
    ("suffix", "text"),
    [("json", '{"label": %d}'), ("cls", "%d"), ("info.json", '{"label": %d}'), ("y.cls", "%d.0\n")],
)
def test_a_picture_with_its_own_description_is_a_row(tmp_path, name, suffix, text):
    files = {"22.png": None, name: None, f"22.{suffix}": text % 1}
    files[f"{name[:-4]}.{suffix}"] = text % 2
    assert rows_of(tmp_path, files, "label") == [("22.png", 1), (name, 2)]


def test_a_row_never_takes_the_texts_of_another(tmp_path):
    files = {"22.png": None, "22.txt": "mine", "22.05.png": None, "22.05.json": '{"n": 1}'}
    files |= {"v.a.png": None, "v.a.txt": "a", "v.b.png": None, "v.gone.txt": "lost"}
    files |= {"7.png": None, "7.5.png": None}
    found = dict(rows_of(tmp_path, files, "caption"))
    assert found == {"22.png": "mine", "v.a.png": "a"} | dict.fromkeys(
        ["22.05.png", "v.b.png", "7.png", "7.5.png"], ""
    )


def test_a_version_with_its_own_caption_shares_the_label_but_a_number_does_not(tmp_path):
    files = dict.fromkeys(["1.png", "1.v2.png", "1.5.png"]) | {"1.cls": "3"}
    files |= {"1.v2.txt": "again", "1.5.txt": "other"}
    assert rows_of(tmp_path, files, "label") == [("1.png", 3), ("1.v2.png", 3), ("1.5.png", -1)]


def test_parts_of_a_sample_stay_out_of_the_rows(tmp_path):
    files = {"a.png": None, "a.json": '{"text": "a", "width": 48}', "a.0.png": None}
    files |= {"a.depth.png": None, "a.depth.json": '{"scale": 2, "width": 48}'}
    assert rows_of(tmp_path, files, "caption", "scale") == [("a.png", "a", None)]


def test_texts_with_a_role_in_their_names_are_all_read(tmp_path):
    files = {"a.input.png": None, "a.info.json": '{"n": 1}', "a.more.JSON": '{"n": 2, "m": 3}'}
    files |= {"a.output.cls": "4", "a.caption.txt": "A\r\n", "a.url.txt": "u", "a.xy.json": "[5]"}
    source = shard(tmp_path, {name: text or png() for name, text in files.items()})
    expected = {"label": 4, "caption": "A", "n": 1, "more_n": 2, "m": 3, "url": "u", "xy": [5]}
    assert source.fields(0) == {"path": "a.input.png", "shard": "0.tar", **expected}
    assert source.notices() == []
    assert column(open_source("tar", tmp_path, caption_field="url"), "caption") == ["u"]
    assert column(open_source("tar", tmp_path, caption_suffix="url.txt"), "caption") == ["u"]


@pytest.mark.parametrize("more", [{"a.txt": "a"}, {"b.rgb.jpg": None, "b.depth.png": None}])
def test_parts_without_a_main_picture_are_refused_until_one_is_chosen(tmp_path, more):
    files = {"a.rgb.jpg": None, "a.depth.png": None, **more}
    with pytest.raises(InvalidInput, match=r"parts of one sample.*'image_suffix'.*'rgb\.jpg'"):
        rows_of(tmp_path, files)
    assert {row[0][1:] for row in rows_of(tmp_path, files, image_suffix="rgb.jpg")} == {".rgb.jpg"}


def test_dotted_names_of_plain_photos_are_all_rows(tmp_path):
    names = ["cat.1.jpg", "cat.2.jpg", "dog.1.jpg", "dog.2.jpg", "x.rf.ab.jpg", "x.rf.cd.jpg"]
    assert rows_of(tmp_path, dict.fromkeys(names)) == [(name,) for name in names]


def test_a_link_may_lead_to_a_later_member_but_not_out_of_the_shard(tmp_path):
    root = write_files(tmp_path / "set", {"c.png": png(3), ".store/text": "hello"})
    links = {"a.png": "b.png", "b.png": "c.png", "a.txt": ".store/text", "latest": "/nowhere"}
    for name, target in links.items():
        (root / name).symlink_to(target)

    def packed():
        with tarfile.open(tmp_path / "0.tar", "w") as archive:
            archive.add(root, ".")
        return open_source("tar", tmp_path / "0.tar")

    source = packed()
    assert column(source, "path") == ["c.png", "a.png", "b.png"]
    assert column(source, "caption") == ["", "hello", ""]
    assert {source.read(item) for item in range(3)} == {png(3)}
    (root / "c.txt").symlink_to("/elsewhere/c.txt")
    with pytest.raises(InvalidInput, match=r"'c\.txt' as a link .* --dereference"):
        packed()
