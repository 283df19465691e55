"""Machines share indexes through a store. A cache folder of its own makes each a machine."""

import concurrent.futures
import json
import os
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.data import index_store
from batchwell_service.data.index_store import store_location
from batchwell_service.data.storage.disk import DiskStore
from batchwell_service.pipeline import Blueprint, Pipeline, opening, sharing
from batchwell_service.pipeline.archive import NotKept
from batchwell_service.pipeline.config import NEWEST, SCAN, read_pipelines
from batchwell_service.sources import checksums, files, fitting, survey
from tests.harness.albums import Album
from tests.harness.batches import digests, open_pipeline, undisturbed
from tests.harness.captions import IDS, precomp_entry, write_precomp
from tests.harness.image_sets import image_entry, png, tar_bytes, write_files
from tests.harness.processes import run_batchwell
from tests.harness.tables import hugging_face, write_table
from tests.harness.toy import write_pipelines
from tests.sources.test_content import bmp, write_set


class Machines:
    def __init__(self, folder):
        self.folder, self.store, self._count = folder, folder / "store", 0

    def cache(self):
        self._count += 1
        return self.folder / f"cache{self._count}"

    def open(self, file, wanted=NEWEST, cache=None):
        """As a service does."""
        (spec,), began = read_pipelines(file), time.time()
        blueprint = Blueprint(spec.with_store(str(self.store), wanted))
        opening.publish(pipeline := Pipeline.open(blueprint, cache or self.cache()), began)
        return pipeline

    def index(self, file, cache=None):
        return self.open(file, SCAN, cache)

    def files(self):
        return {it: it.read_bytes() for it in self.store.rglob("*") if it.is_file()}


@pytest.fixture
def machines(tmp_path):
    return Machines(tmp_path)


@pytest.fixture
def album(tmp_path):
    return Album(tmp_path / "album")


@pytest.fixture
def touched(monkeypatch, machines):
    """The data's files that are read, and the folders that are listed."""
    names = []

    def noting(method):
        def noted(store, *arguments):
            if not store.where().startswith(str(machines.store)):
                names.append(arguments[0] if arguments else "/")
            return method(store, *arguments)

        return noted

    for name in ("read", "open", "walk", "names", "glob"):
        monkeypatch.setattr(DiskStore, name, noting(getattr(DiskStore, name)))
    return names


def served(pipeline):
    return digests(undisturbed(pipeline, pipeline.name, 2))


def write_any(folder, kind):
    if kind in ("folder", "tar", "lmdb", "coco", "yolo"):
        return write_set(folder, kind, 200)
    write_files(folder, {f"{part}/{n}.png": png(n) for n in range(4) for part in ("a", "b")})
    write_files(folder, {"rows.csv": "file\n0.png\n1.png\n"})
    write_table(folder / "rows.parquet", hugging_face([png(0), png(1)]))
    table, photos = (
        {"type": "table", "path": "rows.csv", "images": "a"},
        {"type": "folder", "path": "a"},
    )
    entries = {
        "table": {"source": table},
        "parquet": {"source": {"type": "table", "path": "rows.parquet"}},
        "mix": {"source": {"type": "mix", "sources": [table, photos]}, "where": "width > 1"},
        "paired": {"source": photos | {"paired": {"twin": {"path": "b", "kind": "image"}}}},
    }
    return write_pipelines(folder, it=entries[kind] | {"recipe": {"type": "image", "size": 8}})


KINDS = ["folder", "tar", "lmdb", "coco", "yolo", "table", "parquet", "mix", "paired"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_machine_that_mounts_the_data_elsewhere_reads_none_of_them(
    tmp_path, machines, touched, kind
):
    file, cache = write_any(tmp_path / "here", kind), machines.cache()
    done = run_batchwell("index", file, "--index-store", machines.store, "--cache-dir", cache)
    stored, moved = machines.files(), file.parent.rename(tmp_path / "there") / file.name
    shutil.rmtree(cache)
    touched.clear()
    second = machines.open(moved)
    assert set(touched) == ({"rows.parquet"} if kind == "parquet" else set())  # which it unpacks
    assert f"version {second.version}, published" in done.stdout
    fetched = [each.stat() for each in second.cache_dir.glob("fetched/*")]
    for index in second.indexes:  # so none was worked out again
        assert any(os.path.samestat(os.fstat(index.file.fileno()), each) for each in fetched)
    assert served(second) == digests(undisturbed(moved, "it", 2))
    assert machines.files() == stored and not cache.exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_with_other_times_serves_the_same(tmp_path, machines, touched, caplog, kind):
    first = machines.index(write_any(tmp_path / "here", kind))
    shutil.copytree(tmp_path / "here", tmp_path / "copy", copy_function=shutil.copyfile)
    touched.clear()
    second = machines.open(tmp_path / "copy/pipelines.yaml")
    # Only a scan reads the columns beside pictures.
    assert "/" not in touched and ("scanned here" in caplog.text) == (kind == "parquet")
    assert (second.queue, served(second)) == (first.queue, served(first))


def test_a_large_copys_files_are_asked_in_processes(machines, album, monkeypatch, caplog):
    write_files(album.folder, {os.fsdecode(b"photos/\xff.png"): png()})
    first = machines.index(album.file)
    copy = shutil.copytree(album.folder, machines.folder / "copy", copy_function=shutil.copyfile)
    monkeypatch.setattr(files, "_LEAST_FOR_PROCESSES", 1)
    monkeypatch.setattr(files, "_NAMES_AT_ONCE", 5)
    second = machines.open(copy / "pipelines.yaml")
    table = files.FileTable(second.indexes[0], "folder0", copy / "photos")
    assert second.version == first.version and table.is_current() and len(table.names) == 13
    assert "scanned here" not in caplog.text
    monkeypatch.setattr(fitting, "_FILES_TRIED", 1)
    write_files(copy / "photos", {table.names[7]: png(1) + b"longer"})
    assert machines.open(copy / "pipelines.yaml").version != first.version
    assert f"{table.where(7)} has changed" in caplog.text


@pytest.mark.parametrize("is_same", [True, False])
def test_a_large_copys_captions_are_compared_in_processes(machines, monkeypatch, caplog, is_same):
    file = write_pipelines(machines.folder, it=image_entry("folder", "${DATA}"))
    contents = {f"{n}.{end}": it for n in range(5) for end, it in (("png", png()), ("txt", f"{n}"))}
    for name in ("here", "copy"):
        write_files(machines.folder / name, contents)
    monkeypatch.setenv("DATA", str(machines.folder / "here"))
    machines.index(file)
    caption = machines.folder / "copy/3.txt"
    for path in caption.parent.iterdir():
        os.utime(path, (1, 1))
    if not is_same:
        caption.write_text("x")
    monkeypatch.setenv("DATA", str(caption.parent))
    monkeypatch.setattr(survey, "_MANY_FILES", 1)
    monkeypatch.setattr(files, "_NAMES_AT_ONCE", 2)
    assert machines.open(file).source.fields(3)["caption"] == ("3" if is_same else "x")
    assert ("scanned here" in caplog.text) == (f"{caption} is not" in caplog.text) != is_same


@pytest.mark.parametrize("kind", ["folder", "tar", "lmdb", "coco", "yolo"])
@pytest.mark.parametrize("keeps_times", [True, False])
def test_other_pixels_of_the_same_sizes_are_scanned(tmp_path, machines, kind, keeps_times):
    first = machines.index(write_set(tmp_path / "here", kind, 200))
    other = write_set(tmp_path / "other", kind, 10)
    for path in () if keeps_times else other.parent.rglob("*"):
        os.utime(path)
    assert served(machines.open(other)) == digests(undisturbed(other, "it", 2)) != served(first)
    assert machines.open(first.spec.file).version == first.version


def annotated(kind, word="cat", count=2):
    """The source, and its files. Their sizes don't depend on the word."""
    photos = {f"{n}.png": png(n) for n in range(count)}
    files = {f"images/{name}": photo for name, photo in photos.items()}
    rows = "\n".join(["file_name,caption", f"0.png,{word}", "1.png,any"])
    source = {"type": kind.partition("-")[0], "path": "${DATA}/images"}
    if kind == "folder-captions":
        files["images/1.txt"] = word
    elif kind == "folder-metadata":
        files["images/metadata.csv"] = rows
    elif kind == "folder-above":
        files["metadata.csv"] = rows.replace("\n", "\nimages/")
    elif kind == "tar":  # with the same checksum of pictures, and a shard for each further one
        files = {
            f"images/{n}.tar": tar_bytes({"a.png": png(n), "a.txt": word}) for n in range(count)
        }
    elif kind == "table":
        files["rows.csv"] = rows + "\n2.png,late"
        source |= {"path": "${DATA}/rows.csv", "images": "${DATA}/images", "skip_missing": True}
    elif kind.startswith("table"):
        rows = {"image": list(photos.values()), "caption": [word] * count}
        files, sink = {}, pa.BufferOutputStream()
        (pq.write_table if "parquet" in kind else feather.write_feather)(
            pa.table(rows), sink, compression="none" if "parquet" in kind else "uncompressed"
        )
        files[f"images/0.{kind.partition('-')[2]}"] = sink.getvalue().to_pybytes()
    elif kind == "coco":
        images = [{"id": n, "file_name": f"{n}.png"} for n in range(3)]
        content = {"images": images, "annotations": [{"image_id": 0, "caption": word}]}
        files["a.json"] = json.dumps(content | {"categories": [{"id": 1, "keypoints": ["a"]}]})
        source = {"type": "coco", "annotations": "${DATA}/a.json", "images": "${DATA}/images"}
        source["skip_missing"] = True
    else:
        label, name = (word, "cat") if kind == "yolo-labels" else ("cat", word)
        listed = "\n".join(f"images/{n}.png" for n in range(count))
        files |= {"labels/0.txt": f"0 .5 .5 .5 .5 .{ord(label[-1])} .5 2", "train.txt": listed}
        split = "images" if kind == "yolo-labels" else "train.txt"
        files["data.yaml"] = f"train: {split}\nkpt_shape: [1, 3]\nnames: [{name}]"
        source["path"] = "${DATA}/data.yaml"
    return source, files


ANNOTATED = ["folder-captions", "folder-metadata", "folder-above", "tar", "table", "coco"]
ANNOTATED += ["table-parquet", "table-arrow", "yolo-labels", "yolo-list"]


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def lay_out(name, kind, time, **how):
        """Points DATA at the folder. Only files with other bytes are written, and get the time."""
        source, files = annotated(kind, **how)
        for key, content in files.items():
            path, data = (
                tmp_path / name / key,
                content.encode() if isinstance(content, str) else content,
            )
            if not path.exists() or path.read_bytes() != data:
                write_files(tmp_path / name, {key: data})
                os.utime(path, (time, time))
        monkeypatch.setenv("DATA", str(tmp_path / name))
        return write_pipelines(
            tmp_path, it={"source": source, "recipe": {"type": "image", "size": 8}}
        )

    return lay_out


@pytest.mark.parametrize("kind", ANNOTATED)
def test_edited_annotations_are_never_served_as_they_were_indexed(machines, lay_out, caplog, kind):
    first = machines.index(lay_out("here", kind, 1))
    for name, time_of_files in (("copy", 2), ("layer", 1), ("here", 2)):
        caplog.clear()
        joined = machines.open(file := lay_out(name, kind, time_of_files, word="dog"))
        assert joined.version == open_pipeline(file, "it").version != first.version, name
        assert "scanned here" in caplog.text and str(machines.folder / name) in caplog.text


@pytest.mark.parametrize("kind", ANNOTATED)
def test_a_variable_that_points_at_a_superset_serves_all_of_it(machines, lay_out, caplog, kind):
    first = machines.index(lay_out("small", kind, 1))
    assert machines.open(lay_out("copy", kind, 2)).version == first.version
    assert ("scanned here" in caplog.text) == (kind in ("table-parquet", "table-arrow"))
    for name, time_of_files in (("large", 1), ("larger-copy", 2)):
        assert len(machines.open(lay_out(name, kind, time_of_files, count=3)).default) == 3


def test_a_class_that_only_another_split_has_counts_in_a_copy(tmp_path, machines, monkeypatch):
    file = write_pipelines(tmp_path, it=image_entry("folder", "${DATA}", split="val"))
    for name, classes in (("small", "b"), ("large", "ab")):
        training = {f"train/{each}/0.png": png() for each in classes}
        write_files(tmp_path / name, training | {"val/b/0.png": png()})
        monkeypatch.setenv("DATA", str(tmp_path / name))
        assert machines.open(file).source.fields(0)["label"] == classes.index("b")


def test_a_running_jobs_version_keeps_the_annotations_that_it_had(machines, lay_out):
    old = machines.index(lay_out("here", "folder-captions", 1))
    new = machines.open(lay_out("here", "folder-captions", 2, word="dog"))
    revived = opening.revive_from_store(new, old.version, new.cache_dir)
    assert [each.source.fields(1)["caption"] for each in (revived, new)] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("kind", "place"),
    [*(("yolo-labels", it) for it in ("images", "labels", "")), ("yolo-list", "labels")],
)
def test_the_store_is_refused_in_a_folder_that_only_a_data_yaml_names(
    machines, lay_out, kind, place
):
    (spec,) = read_pipelines(lay_out("here", kind, 1))
    blueprint = Blueprint(spec.with_store(str(machines.folder / "here" / place / "store"), SCAN))
    with pytest.raises(InvalidInput, match="lies inside the data"):
        blueprint.sharing(machines.cache()).refuse_data_folder()


@pytest.mark.parametrize(
    "source", [{"type": "table", "path": "rows.csv"}, {"type": "folder", "path": "set"}]
)
def test_nothing_is_published_where_a_table_or_a_link_leads(tmp_path, machines, caplog, source):
    write_files(tmp_path, {"far/0.png": png(), "rows.csv": "file\nfar/0.png", "set/a/0.png": png()})
    (tmp_path / "set/b").symlink_to(tmp_path / "far")
    machines.store = tmp_path / "far/store"
    machines.index(
        write_pipelines(tmp_path, it={"source": source, "recipe": {"type": "image", "size": 8}})
    )
    assert "lies inside the data" in caplog.text and not machines.store.exists()


def test_a_file_that_the_start_did_not_try_is_checked_when_it_is_read(machines, album, monkeypatch):
    monkeypatch.setattr(checksums, "windows_of", lambda sizes: [(0, 0, 10)])
    monkeypatch.setattr(fitting, "_FILES_TRIED", 1)
    first, content = machines.index(album.file), album.photo(3).read_bytes()
    copy = shutil.copytree(album.folder, machines.folder / "copy", copy_function=shutil.copyfile)
    for folder, fate in ((copy, "is not what it was when"), (album.folder, "has changed since")):
        (folder / "photos/996.png").write_bytes(content[:99] + b"?" + content[100:])
        second = machines.open(folder / "pipelines.yaml")
        assert second.version == first.version
        with pytest.raises(Changed, match=rf"996\.png {fate} it was scanned"):
            served(second)


def test_a_changed_file_is_named_and_half_a_copy_replaces_nothing(machines, album, caplog):
    whole = machines.index(album.file)
    copy = shutil.copytree(album.folder, machines.folder / "copy")
    (copy / "photos/996.png").unlink()
    assert len(machines.open(copy / "pipelines.yaml").default) == 11
    assert "996.png is gone" in caplog.text and "batchwell index" in caplog.text
    assert machines.open(album.file).version == whole.version


def test_added_files_wait_for_a_scan_which_reads_only_them(
    machines, album, touched, monkeypatch, caplog
):
    monkeypatch.setattr(checksums, "windows_of", lambda sizes: [])
    machines.open(album.file)  # the first start fills an empty store
    album.add(1)
    assert len(machines.open(album.file).default) == 12
    assert f"files have come or gone in {album.folder / 'photos'}" in caplog.text
    touched.clear()
    assert len(machines.index(album.file).default) == 13 and touched == ["", "/", "987.png"]
    assert len(machines.open(album.file).default) == 13


def test_a_copy_is_never_taken_for_a_scan_of_its_own(tmp_path, machines):
    def pack(caption):
        write_files(tmp_path, {"set/0.tar": tar_bytes({"a.png": png(), "a.txt": caption})})
        os.utime(tmp_path / "set/0.tar", (1, ord(caption)))

    pack("a")
    machines.index(file := write_pipelines(tmp_path, it=image_entry("tar", "set")))
    pack("b")
    machines.open(file, cache=(cache := machines.cache()))
    assert machines.index(file, cache).source.fields(0)["caption"] == "b"


@pytest.mark.parametrize("spelling", ["${ROOT}/photos", "{root}/photos"])
def test_a_path_that_is_spelt_otherwise_is_listed_but_not_read(
    machines, album, touched, monkeypatch, spelling
):
    def file_at(root):
        monkeypatch.setenv("ROOT", str(root))
        path = spelling.replace("{root}", str(root))
        return write_pipelines(album.folder, it=image_entry("folder", path))

    first = machines.index(file_at(album.folder))
    (machines.folder / "mount").symlink_to(album.folder)
    touched.clear()
    assert machines.open(file_at(machines.folder / "mount")).version == first.version
    assert touched == ([] if "$" in spelling else ["", "/"])


def test_a_wider_pattern_is_not_served_from_the_narrower_ones_index(
    tmp_path, machines, monkeypatch
):
    write_files(tmp_path, {f"set/{n}.tar": tar_bytes({"a.png": png(n)}) for n in range(3)})
    file = write_pipelines(tmp_path, it=image_entry("tar", "set/${SHARDS}"))
    for last in (1, 2):
        monkeypatch.setenv("SHARDS", f"{{0..{last}}}.tar")
        assert len(machines.open(file).default) == last + 1


@pytest.mark.parametrize(
    ("source", "values"),
    [
        ({"type": "tar", "path": "${IT}.tar"}, ["small", "large"]),
        ({"type": "tar", "path": "${IT}"}, ["small.tar", "large.tar"]),
        ({"type": "folder", "path": "./${IT}/photos"}, ["small", "large"]),
        ({"type": "table", "path": "${IT}/rows.csv", "images": "large/photos"}, ["small", "large"]),
    ],
)
def test_a_variable_that_chooses_among_data_is_not_taken_for_a_mount(
    tmp_path, machines, monkeypatch, source, values
):
    for name, count in (("small", 1), ("large", 2)):
        photos = {f"{n}.png": png(n) for n in range(count)}
        write_files(tmp_path / name / "photos", photos)
        rows = "\n".join(["file", *photos])
        write_files(tmp_path, {f"{name}.tar": tar_bytes(photos), f"{name}/rows.csv": rows})
    file = write_pipelines(tmp_path, it={"source": source, "recipe": {"type": "image", "size": 8}})
    for count, value in enumerate(values, 1):
        monkeypatch.setenv("IT", value)
        assert len(machines.open(file).default) == count


def test_a_new_password_or_signature_is_the_same_spelling(tmp_path, monkeypatch):
    url = "https://me:${SECRET}@127.0.0.1/${SPLIT}/0.tar?sig=${SECRET}"
    file = write_pipelines(tmp_path, it=image_entry("tar", url))

    def spelling(split, secret):
        monkeypatch.setenv("SPLIT", split)
        monkeypatch.setenv("SECRET", secret)
        return read_pipelines(file)[0].written_source

    assert spelling("train", "old") == spelling("train", "new") != spelling("val", "new")


def flip(path):
    content = path.read_bytes()
    path.write_bytes(content[:-99] + bytes([content[-99] ^ 1]) + content[-98:])


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("v1/indexes/*/1", flip),
        ("v1/indexes/*/1", os.unlink),
        ("v1/indexes/*/0", lambda path: os.truncate(path, 100)),
        ("v1/pipelines/*/newest-*", lambda path: os.truncate(path, 100)),
        ("v1/pipelines/*/newest-*", lambda path: path.write_bytes(b"\x80\x04K\x01.")),
    ],
)
def test_a_damaged_store_costs_a_scan_and_is_mended(
    machines, album, caplog, touched, monkeypatch, pattern, harm
):
    monkeypatch.setattr(index_store, "_PART_BYTES", 512)
    first = machines.index(album.file)
    harm(next(machines.store.glob(pattern)))
    assert served(second := machines.open(album.file)) == served(first)
    assert "scanned here" in caplog.text and "batchwell index" in caplog.text
    assert not list(second.cache_dir.glob("fetched/*"))
    machines.index(album.file, first.cache_dir)
    touched.clear()
    assert machines.open(album.file).version == first.version and not touched


def test_a_writer_that_stops_anywhere_leaves_a_whole_index(machines, album, monkeypatch, caplog):
    monkeypatch.setattr(index_store, "_PART_BYTES", 1024)
    old, write = machines.index(album.file), DiskStore.write
    album.add()
    for allowed in range(99):
        turns = iter(range(allowed))

        def failing(*arguments, turns=turns):
            if next(turns, None) is None:
                raise OSError("the disk is full")
            write(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(DiskStore, "write", failing)
            new = machines.index(album.file)
        if (version := machines.open(album.file).version) != old.version:
            break
    assert version == new.version and allowed > 4
    assert "is not published" in caplog.text and "scanned here" not in caplog.text


def test_of_two_writers_at_once_the_later_scan_stays(machines, album):
    began, old = time.time(), machines.index(album.file)
    album.add()
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        new, *_ = threads.map(machines.index, [album.file] * 4, [machines.cache() for _ in "abcd"])
    opening.publish(old, began)
    assert machines.open(album.file).version == new.version
    assert not list(machines.store.rglob("*.draft"))


def test_another_release_has_indexes_of_its_own(machines, album, monkeypatch):
    ours = machines.index(album.file)
    album.add()
    with monkeypatch.context() as patch:
        patch.setattr(sharing, "__version__", "99.0")
        assert len(machines.open(album.file).default) == 16
    assert machines.open(album.file).version == ours.version


def test_an_older_version_comes_from_the_store_while_its_files_and_options_last(machines, album):
    old = machines.index(album.write(album=album.entry(where="width > 1")))
    album.add()
    machines.index(album.file)
    new = machines.open(album.file)
    assert served(opening.revive_from_store(new, old.version, new.cache_dir)) == served(old)
    for unknown in ("0" * 12, "../x"):
        with pytest.raises(NotKept):
            opening.revive_from_store(new, unknown, new.cache_dir)
    larger = machines.open(album.write(album=album.entry(16, where="width > 1")))
    with pytest.raises(NotKept, match="with these options"):
        opening.revive_from_store(larger, old.version, larger.cache_dir)
    album.photo(0).write_bytes(bmp(1))
    with pytest.raises(Changed, match=r"999\.png has changed"):
        opening.revive_from_store(new, old.version, new.cache_dir)


def test_tokens_are_taken_too_unless_the_vocabulary_differs(tmp_path, machines):
    write_precomp(tmp_path / "here", ["a dog", "a cat"], 2)
    first = machines.index(write_pipelines(tmp_path / "here", it=precomp_entry()))
    moved = (tmp_path / "here").rename(tmp_path / "there") / "pipelines.yaml"
    second = machines.open(moved)
    assert second.version == first.version
    assert [os.fstat(each.file.fileno()).st_nlink for each in second.indexes] == [2, 2]
    (moved.parent / "vocab.json").write_text(json.dumps({"word2idx": IDS | {"new": len(IDS)}}))
    assert machines.open(moved).version == open_pipeline(moved, "it").version != first.version


def test_a_dataset_of_ones_own_is_not_stored(machines, project):
    project.dataset("return index")
    said = run_batchwell("index", project.file(), "--index-store", machines.store)
    assert "which each machine makes" in said.stdout and not machines.store.exists()


def test_the_command_publishes_what_it_can_and_never_into_the_data(machines, album):
    album.write(broken=album.entry(epochsize=3))
    done = run_batchwell("index", album.file, "--index-store", "store", cwd=machines.folder)
    assert (done.returncode, "epoch_size" in done.stderr) == (1, True)
    pipeline = machines.open(album.write())
    assert done.stdout == f"album: 12 rows, version {pipeline.version}, published\n"
    assert not any(b"photos" in content for content in machines.files().values())
    assert json.loads(next(machines.store.glob("v1/pipelines/*/newest-*")).read_text())["indexes"]

    (machines.folder / "link").symlink_to(album.folder / "photos")
    machines.store = machines.folder / "link/store"
    done = run_batchwell("index", album.file, "--index-store", machines.store)
    assert (done.returncode, "lies inside the data" in done.stderr) == (1, True)
    assert machines.open(album.file).version == pipeline.version and not machines.store.exists()
    done = run_batchwell("index", album.file, "--index-store", album.file)
    assert (done.returncode, "was not published" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    "text",
    ["s3://key:hush/hush@bucket", "ftp://me:hush@host", "https://me:hush/x@host", "gs://b?k=hush"],
)
def test_an_address_that_is_refused_is_not_repeated(text):
    with pytest.raises(InvalidInput, match="--index-store") as refusal:
        store_location(text)
    assert "hush" not in str(refusal.value)
