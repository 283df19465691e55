"""Sets with the same names and sizes are told apart, and a cache hides no change of a file."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from batchwell import Loader
from batchwell.wire.errors import Changed, InvalidInput
from batchwell_service.sources.checksums import Parts
from tests.data.test_cache import cache_of
from tests.harness.batches import open_pipeline, undisturbed
from tests.harness.captions import precomp_entry, some_captions, write_precomp
from tests.harness.image_sets import encoded, image_entry, ppm, tar_bytes, write_files, write_lmdb
from tests.harness.pose_sets import person, write_coco
from tests.harness.storage import WebServer
from tests.harness.toy import write_pipelines

KINDS = ["folder", "tar", "lmdb", "coco", "yolo"]


def bmp(level, size=(160, 120)):
    """Its first 16 KiB, which hold the lowest rows, are the same for every level."""
    image = Image.new("RGB", size)
    image.paste((level,) * 3, (0, 0, size[0], size[1] // 2))
    return encoded(image, "BMP")


def write_set(folder, kind, level, **entry):
    """The files' sizes and times don't depend on `level`."""
    files = {"a.bmp": bmp(7), "b.bmp": bmp(level)}
    whole = image_entry(kind, "images")
    if kind == "tar":
        write_files(folder, {"images/0.tar": tar_bytes(files)})
    elif kind == "lmdb":
        folder.mkdir(exist_ok=True)
        made = write_lmdb(folder / "made", files, listed=False)
        write_files(folder, {"images/data.mdb": (made / "data.mdb").read_bytes()})
        shutil.rmtree(made)
    elif kind == "coco":
        images = [{"id": number, "file_name": name} for number, name in enumerate(files, 1)]
        whole["source"] = write_coco(folder, images=images)
        write_files(folder / "images", files)
    else:
        write_files(folder / "images", files)
    if kind == "yolo":
        label, data = "0 .5 .5 .5 .5 .5 .5 2", "train: images\nkpt_shape: [1, 3]\nnames: [thing]"
        write_files(folder, {"labels/a.txt": label, "data.yaml": data})
        whole["source"]["path"] = "data.yaml"
    for path in folder.rglob("*"):
        os.utime(path, (10**9, 10**9))
    return write_pipelines(folder, it=whole | entry)


@pytest.mark.parametrize("kind", KINDS)
def test_other_pixels_are_another_set_and_a_copy_is_the_same(tmp_path, kind):
    ours, copy, theirs = (
        open_pipeline(write_set(tmp_path / name, kind, level), "it")
        for name, level in (("ours", 200), ("copy", 200), ("theirs", 10))
    )
    assert ours.default.plan_fingerprint == theirs.default.plan_fingerprint
    assert ours.queue == copy.queue != theirs.queue
    assert ours.checksums == copy.checksums != theirs.checksums


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_index_is_not_taken_for_other_pixels_with_the_old_times(tmp_path, kind):
    before = open_pipeline(write_set(tmp_path, kind, 200), "it").queue
    assert open_pipeline(write_set(tmp_path, kind, 10), "it").queue != before
    assert open_pipeline(write_set(tmp_path, kind, 200), "it").queue == before


def test_one_changed_feature_is_noticed(tmp_path):
    write_precomp(tmp_path, some_captions(1500), 300)
    file = write_pipelines(tmp_path, it=precomp_entry())
    before = open_pipeline(file, "it").queue
    features = np.load(tmp_path / "train_ims.npy")
    features.reshape(-1)[-1] += 1
    np.save(tmp_path / "train_ims.npy", features)
    assert open_pipeline(file, "it").queue != before


def test_a_large_set_is_sampled_all_over():
    read = []
    Parts(np.full(100_000, 10**6), lambda *window: read.append(window) or b"").checksum()
    parts, starts, lengths = np.array(read).T
    assert lengths.sum() == 4 << 20 and (starts + lengths <= 10**6).all()
    assert np.diff(np.sort(parts)).max() < 200 and len(set(starts // 10**5)) == 10


def test_two_deployments_on_one_redis_get_their_own_pictures(tmp_path, fleet):
    url, files = fleet.redis().url, {}
    for name, level in (("ours", 200), ("copy", 200), ("theirs", 10)):
        write_files(tmp_path / name / "train", {f"{n}.bmp": bmp(level, (8, 8)) for n in range(200)})
        files[name] = write_pipelines(tmp_path / name, train=image_entry("folder", "train"))
    gateways = {200: fleet.gateway(files["ours"], url), 10: fleet.gateway(files["theirs"], url, 1)}
    fleet.worker(files["copy"], url)
    for level, gateway in gateways.items():
        with Loader(gateway.grpc, "train", 4, normalize=False) as loader:
            assert [batch["image"].max() for batch in loader] == [level] * 50


def test_a_checkpoint_knows_its_pixels_unless_it_is_of_format_1(tmp_path):
    def loader_over(name, level):
        write_files(tmp_path / name / "images", {f"{n}.ppm": ppm(level + n) for n in range(4)})
        file = write_pipelines(tmp_path / name, it=image_entry("folder", "images"))
        return Loader(file, "it", 1, shuffle=False, workers=1)

    plan = "f1267ab6696b0e63eaecf61e9e959a72"
    with loader_over("ours", 200) as loader:
        next(iter(loader))
        state, version = loader.state_dict(), loader.version
    sums = "bytes=95fc27eb61ac9826 heads=47855e2e4ff93a629bcc11ae55d23355"
    assert state["fingerprint"] == f"{plan} {sums} version={version}"
    with loader_over("theirs", 10) as loader:
        len(loader)
        with pytest.raises(InvalidInput, match="content or order"):
            loader.load_state_dict(state)
        loader.load_state_dict(state | {"version": 1, "fingerprint": plan})
        assert [batch["path"] for batch in loader] == [["1.ppm"], ["2.ppm"], ["3.ppm"]]


def cached_batches(file, *arguments, **settings):
    """Each batch, with its hits in the cache."""
    cache = cache_of(file)
    for batch in undisturbed(file, "it", *arguments, cache=cache, **settings):
        yield batch | {"hits": cache.hits}
        cache.begin_batch()


@pytest.mark.parametrize("kind", KINDS)
def test_a_cached_picture_that_is_replaced_ends_the_stream(tmp_path, kind):
    batches = cached_batches(write_set(tmp_path, kind, 200, cache="10MB"), 2, epochs=3)
    assert [next(batches)["hits"] for _ in range(2)] == [0, 2]
    for path in (tmp_path / "images").iterdir():
        os.utime(path)
    with pytest.raises(Changed, match="has changed since it was scanned"):
        next(batches)


def test_also_if_it_keeps_its_size_and_time(tmp_path):
    file = write_set(tmp_path, "folder", 200, cache="10MB")
    with Loader(file, "it", 2, workers=1) as loader:
        list(loader)
        write_set(tmp_path / "other", "folder", 10)
        os.replace(tmp_path / "other/images/b.bmp", tmp_path / "images/b.bmp")
        with pytest.raises(Changed, match=r"b\.bmp is not what it was"):
            for _ in range(20):  # past what was made ahead
                list(loader)


def test_a_cached_picture_that_is_deleted_is_a_bad_sample(tmp_path):
    file = write_set(tmp_path, "folder", 200, cache="10MB")
    batches = cached_batches(file, 2, epochs=2, shuffle=False)
    assert next(batches)["valid"].all()
    (tmp_path / "images/b.bmp").unlink()
    assert next(batches)["valid"].tolist() == [True, False]


def test_a_cached_mask_that_is_replaced_ends_the_stream(tmp_path):
    source = write_coco(tmp_path, [person()]) | {"masks": "masks"}
    write_files(tmp_path, {"masks/000000000001.png": bmp(255)})
    recipe = {"type": "openpose", "min_keypoints": 1}
    file = write_pipelines(tmp_path, it={"source": source, "recipe": recipe, "cache": "10MB"})
    batches = cached_batches(file, 1, epochs=2)
    next(batches)
    write_files(tmp_path, {"masks/000000000001.png": bmp(0, (161, 120))})
    with pytest.raises(Changed, match=r"000000000001\.png"):
        next(batches)


def test_a_cached_remote_picture_costs_a_head_request_which_shows_a_change(tmp_path):
    with WebServer() as web:
        web.files = {"0.tar": tar_bytes({"a.bmp": bmp(7)})}
        entry = image_entry("tar", f"{web.url}/0.tar") | {"cache": "10MB"}
        file = write_pipelines(tmp_path, it=entry)
        batches = cached_batches(file, 1, epochs=3)
        next(batches)
        web.requests.clear()
        assert next(batches)["hits"] == 1 and set(web.requests) == {("HEAD", "/0.tar")}
        web.files = {"0.tar": tar_bytes({"a.bmp": bmp(8)})}
        with pytest.raises(Changed, match=r"0\.tar has changed"):
            next(batches)
