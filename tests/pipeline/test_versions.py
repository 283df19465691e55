"""A checkpoint finds its own version again. Local mode stands in for a restart."""

import os
import pickle
import subprocess
import time

import pytest

from batchwell import Loader
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.data.index_cache import default_cache_dir
from batchwell_service.pipeline import archive
from tests.harness.albums import Album
from tests.harness.batches import digests, open_pipeline
from tests.harness.image_sets import png, tar_bytes, write_files
from tests.harness.toy import toy_entry, write_pipelines


@pytest.fixture
def album(tmp_path):
    return Album(tmp_path / "album")


def load(file, name="album"):
    return Loader(file, name, 4, workers=1)


def checkpoint(file, name="album"):
    """The state after one batch, and the rest of that epoch."""
    with load(file, name) as loader:
        next(batches := iter(loader))
        return loader.state_dict(), digests(batches)


def test_a_checkpoint_keeps_its_rows_and_options_and_strict_false_moves_it(album, caplog):
    state, rest = checkpoint(album.file)
    album.add()
    with load(album.write(16)) as loader:
        assert (len(loader), newest := loader.version)[0] == 4
        loader.load_state_dict(state)
        assert "its own version" in caplog.text and loader.state_dict() == state
        assert (len(loader), digests(loader)) == (3, rest) and loader.version != newest
        loader.load_state_dict(state, strict=False)
        assert [batch["image"].shape for batch in loader] == [(4, 3, 16, 16)] * 3
        assert loader.version == newest


@pytest.mark.parametrize("kind", ["tar", "table", "mix"])
def test_other_sources_keep_their_rows_too(tmp_path, kind):
    def grow(part):
        photos = {f"{part}{n}.png": png(n) for n in range(6)}
        write_files(tmp_path / "photos", photos)
        write_files(tmp_path / "shards", {f"{part}.tar": tar_bytes(photos)})
        names = sorted(os.listdir(tmp_path / "photos"))
        (tmp_path / "rows.csv").write_text("\n".join(["file", *names]))

    tar = {"type": "tar", "path": "shards"}
    table = {"type": "table", "path": "rows.csv", "images": "photos"}
    source = {"tar": tar, "table": table, "mix": {"type": "mix", "sources": [tar, table]}}[kind]
    file = write_pipelines(tmp_path, it={"source": source, "recipe": {"type": "image", "size": 8}})
    grow("b")
    state, rest = checkpoint(file, "it")
    grow("a")
    with load(file, "it") as loader:
        loader.load_state_dict(state)
        assert digests(loader) == rest


@pytest.mark.parametrize("fate", ["has changed", "is gone"])
def test_a_version_whose_file_has_changed_refuses_its_checkpoint(album, fate):
    state, _ = checkpoint(album.file)
    album.photo(3).unlink() if fate == "is gone" else album.photo(3).write_bytes(png(99, 50))
    with load(album.file) as loader:
        with pytest.raises(InvalidInput, match=rf"other data.*strict=False.*996.png {fate}"):
            loader.load_state_dict(state)
        assert loader.step == 0


def test_without_its_version_a_checkpoint_of_the_same_rows_takes_the_newest(
    album, tmp_path, monkeypatch, caplog
):
    state, _ = checkpoint(album.file)
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path / "other cache"))
    with load(album.write(16)) as loader:
        loader.load_state_dict(state)
        assert [batch["image"].shape[2] for batch in loader] == [16, 16]
    assert "newest options and code" in caplog.text and "no record" in caplog.text


def test_a_source_of_ones_own_keeps_its_options_while_its_scan_finds_the_same(tmp_path):
    state, rest = checkpoint(write_pipelines(tmp_path, it=toy_entry(12)), "it")
    with load(write_pipelines(tmp_path, it=toy_entry(20, size=8)), "it") as loader:
        loader.load_state_dict(state)
        assert digests(loader) == rest


def test_a_pickled_loader_keeps_its_version_or_says_why_not(album):
    with load(album.file) as loader:
        len(loader)
        pickled, epoch = pickle.dumps(loader), digests(loader)
    album.add()
    with pickle.loads(pickled) as loader:
        assert digests(loader) == epoch
    album.photo(0).unlink()
    with pickle.loads(pickled) as loader, pytest.raises(Changed, match=r"999\.png is gone"):
        digests(loader)


def test_old_versions_are_freed_by_age_and_number(album, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "KEPT_UNUSED", 2)
    shelf, versions = archive.Archive(tmp_path, album.file), []

    def kept():
        return {folder.name for folder in tmp_path.glob("versions/*/*")}

    for size in range(8, 13):
        shelf.keep(pipeline := open_pipeline(album.write(size), "album"))
        versions.append(pipeline.version)
        (folder,) = tmp_path.glob(f"versions/*/{pipeline.version}")
        if size == 8:
            shelf.note_use("album", pipeline.version)
            first = folder
        os.utime(folder, (time.time() - 100 + size,) * 2)
    assert kept() == {versions[0], *versions[-2:]}
    for path in (first, first / "used"):
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    shelf.keep(pipeline)
    assert kept() == set(versions[-2:])
    assert (folder / "version.json").stat().st_mode & 0o077 == 0


@pytest.fixture
def lock_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE_DIR", str(cache := tmp_path / "cache"))
    # Permissions do not hold root back.
    lock, unlock = (["chattr", "-R", f"{sign}i"] for sign in "+-")
    if os.geteuid():
        lock, unlock = (["chmod", "-R", f"u{sign}w"] for sign in "-+")

    def lock_it():
        if subprocess.run([*lock, cache]).returncode:
            pytest.skip("root cannot make a folder read-only on this file system")

    yield lock_it
    subprocess.run([*unlock, cache], check=False)


def test_a_read_only_cache_serves_a_current_index_and_its_versions(album, project, lock_cache):
    project.dataset("return index")
    state, rest = checkpoint(album.file)
    album.add()
    expected = {
        album.file: checkpoint(album.file),
        project.file(): checkpoint(project.file(), "it"),
    }
    lock_cache()
    assert {file: checkpoint(file, None) for file in expected} == expected
    with load(album.file) as loader:
        loader.load_state_dict(state)
        assert digests(loader) == rest
    album.add()
    with pytest.raises(InvalidInput, match=rf"{default_cache_dir()}.*outdated.*--cache-dir"):
        open_pipeline(album.file, "album")
