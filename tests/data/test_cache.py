import itertools
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from batchwell import Error, Loader
from batchwell_service.base.memory_file import memory_file
from batchwell_service.data.cache import PictureCache
from batchwell_service.pipeline.cache_memory import cache_memory
from tests.harness.batches import coco_entry, digests, open_pipeline, undisturbed
from tests.harness.image_sets import encoded
from tests.harness.pictures import folder_entry, mixed_sizes, texture, write_photos
from tests.harness.processes import environment
from tests.harness.toy import toy_entry, write_pipelines

BUCKETS = {"density": [48 * 48], "factor": 8}
PHOTO_RECIPES = [
    ("image", {}),
    ("image", {"size": 40, "hflip": True}),
    ("image", {"resize": 50, "interpolation": "bicubic"}),
    ("image", {"size": 40, "resize": 56, "crop": "random", "hflip": True}),
    ("image", {"size": 9, "crop": "random", "interpolation": "nearest", "layout": "hwc"}),
    ("image", {"size": 12, "crop": "random"}),  # JPEGs are decoded at half their size
    ("image", {"size": 32, "crop": "random_resized"}),
    ("buckets", BUCKETS | {"crop": "random", "hflip": True, "p_random_ratio": 0.5}),
    ("buckets", BUCKETS | {"crop": "center"}),
    ("buckets", BUCKETS | {"crop": "smart"}),
]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    sizes = [(2 * height, 2 * width) for height, width in mixed_sizes(30)]
    return write_photos(tmp_path_factory.mktemp("photos"), sizes, suffix="jpg")


def cache_of(file):
    pipeline = open_pipeline(file, "it")
    memory = cache_memory(pipeline)
    cache = PictureCache(memory.fileno(), len(pipeline.source), pipeline.source.item_version)
    cache.memory = memory
    return cache


def epochs(file, cache, count=3, **arguments):
    cache.begin_batch()
    arguments = {"epochs": count, "seed": 5, "cache": cache, "normalize": False} | arguments
    return digests(undisturbed(file, "it", 4, **arguments))


def check_no_byte_changes(folder, entry):
    plain = epochs(write_pipelines(folder, it=entry), PictureCache())
    for size in ("1MB", "200MB"):
        file = write_pipelines(folder, it=entry | {"cache": size})
        cache = cache_of(file)
        assert epochs(file, cache) == plain
        assert cache.hits > 0
    assert cache.hits > 0.8 * cache.misses


@pytest.mark.parametrize(("recipe", "options"), PHOTO_RECIPES)
def test_no_byte_of_a_photo_changes(tmp_path, photos, recipe, options):
    check_no_byte_changes(tmp_path, folder_entry(recipe, photos, **options))


@pytest.mark.parametrize("recipe", ["openpose", "topdown", "image"])
def test_no_byte_of_a_pose_sample_changes(tmp_path, figures, recipe):
    check_no_byte_changes(tmp_path, coco_entry(figures, type=recipe))


@pytest.mark.parametrize("augment", [True, False])
def test_no_byte_of_a_detection_sample_changes(tmp_path, figures, augment):
    entry = coco_entry(figures, type="detection", size=96, masks=True, mosaic=0.5, augment=augment)
    check_no_byte_changes(
        tmp_path, entry | {"transforms": [{"type": "solarize", "when": "always"}]}
    )


@pytest.mark.parametrize("recipe", ["openpose", "topdown"])
def test_no_byte_changes_on_real_photos(tmp_path, data, recipe):
    file = write_pipelines(tmp_path, it=coco_entry(data / "coco", type=recipe) | {"cache": "1GB"})
    assert epochs(file, cache_of(file), 2) == epochs(file, PictureCache(), 2)


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    """A file for each way through the decoders."""
    folder, photo = tmp_path_factory.mktemp("assorted"), Image.fromarray(texture((210, 330)))
    clear = photo.copy()
    clear.putalpha(photo.getchannel("G"))
    files = {
        "plain.jpg": encoded(photo, "JPEG"),
        "large.jpg": encoded(photo.resize((701, 533)), "JPEG", subsampling="4:2:2"),
        "small.jpg": encoded(photo.resize((33, 35)), "JPEG"),
        "turned.jpg": encoded(photo, "JPEG", orientation=6),
        "progressive.jpg": encoded(photo, "JPEG", progressive=True),
        "grey.jpg": encoded(photo.convert("L"), "JPEG"),
        "inks.jpg": encoded(photo.convert("CMYK"), "JPEG"),
        "cut.jpg": encoded(photo, "JPEG")[:-200],
        "clear.png": encoded(clear, "PNG"),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def check_overrides_share_a_cache(folder, entry, choices):
    """Each choice follows each other one into the same cache."""
    file = write_pipelines(folder, it=entry | {"cache": "200MB"})
    cache, plain, cached = cache_of(file), open_pipeline(file, "it"), open_pipeline(file, "it")
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        expected = epochs(plain, PictureCache(), 1, options=options)
        assert epochs(cached, cache, 2, options=options)[: len(expected)] == expected, options
        assert cache.hits > cache.misses / 2


LOOKS = [
    {"background": [255, [1, 2, 3]], "interpolation": ["bilinear", "nearest", "lanczos"]},
    {"augment": [True, False], "hflip": [True, False], "channel_order": ["rgb", "bgr"]},
]


@pytest.mark.parametrize(
    "choices",
    [
        *LOOKS,
        {"size": [40, 41, [24, 60], [60, 24]], "resize": [None, 60, 130]},
        {"crop_area": [[0.08, 1], [0.9, 1]], "crop_ratio": [[1, 1], [0.5, 2]], "layout": ["hwc"]},
    ],
    ids="-".join,
)
def test_overrides_of_image_do_not_get_each_others_pictures(tmp_path, assorted, choices):
    crops = {"crop": ["center", "random", "random_resized"]}
    entry = folder_entry("image", assorted, size=40)
    check_overrides_share_a_cache(tmp_path, entry, choices | crops)


@pytest.mark.parametrize(
    "choices",
    [*LOOKS, {"leftovers": ["merge", "pad"], "p_random_ratio": [0, 0.5], "max_crop": [0.1, 1]}],
    ids="-".join,
)
def test_overrides_of_buckets_do_not_get_each_others_pictures(tmp_path, assorted, choices):
    entry = folder_entry("buckets", assorted, **BUCKETS)
    check_overrides_share_a_cache(
        tmp_path, entry, choices | {"crop": ["center", "random", "smart"]}
    )


def test_a_transform_that_works_in_place_leaves_the_cache_as_it_was(tmp_path, photos):
    (tmp_path / "darkening.py").write_text(
        "def halve(sample, rng):\n    sample['image'] //= 2\n    return sample\n"
    )
    entry = folder_entry("image", photos, size=40, crop="random")
    check_no_byte_changes(tmp_path, entry | {"transforms": ["darkening:halve"]})


def test_the_hit_rate_is_the_share_that_fits_and_the_bound_holds(tmp_path):
    write_photos(tmp_path / "images", [(100, 100)] * 100)
    file = write_pipelines(tmp_path, it=folder_entry("image") | {"cache": "1.2MB"})
    cache = cache_of(file)
    epochs(file, cache, 1)
    epochs(file, cache, 3)
    assert cache.hits + cache.misses == 300 and cache.hits / 3 in (39, 40)
    assert os.fstat(cache.memory.fileno()).st_size == 1_200_000


HALF_A_WRITE = """
import os, signal, sys, numpy as np
from batchwell_service.data.cache import PictureCache

descriptor, writes_to_finish, number = map(int, sys.argv[1:])
real, done = os.pwrite, []

def pwrite(descriptor, data, at):
    if len(done) == writes_to_finish:
        real(descriptor, data[: len(data) // 2], at)
        os.kill(os.getpid(), number)
    done.append(at)
    return real(descriptor, data, at)

os.pwrite = pwrite
PictureCache(descriptor, 10).keep(3, "x", np.full((50, 50, 3), 9, np.uint8), (1, 2))
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("writes_to_finish", [0, 1], ids=["holding the lock", "in the pixels"])
def test_a_writer_that_dies_or_freezes_harms_nobody(writes_to_finish, ending):
    pixels = np.full((50, 50, 3), 9, np.uint8)
    with memory_file() as memory:
        memory.truncate(1 << 20)
        cache, number = PictureCache(memory.fileno(), 10), memory.fileno()
        command = [
            sys.executable,
            "-c",
            HALF_A_WRITE,
            *map(str, (number, writes_to_finish, +ending)),
        ]
        writer = subprocess.Popen(command, pass_fds=[number], env=environment())
        try:
            os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            assert cache.find(3, "x") is None and not cache.holds(3)
            cache.keep(3, "x", pixels, (1, 2))  # returns even if the lock stays taken
        finally:
            writer.kill()
        assert writer.wait() == -signal.SIGKILL
        cache.keep(3, "x", pixels, (1, 2))
        entry = cache.find(3, "x")
        assert np.array_equal(entry.array, pixels) and entry.size == (1, 2)


def test_separate_commands_share_one_cache_and_never_read_a_file_twice(tmp_path, photos, fleet):
    shutil.copytree(photos, tmp_path / "images")
    file = write_pipelines(tmp_path, it=folder_entry("image", size=40) | {"cache": "10MB"})
    expected = digests(undisturbed(file, "it", 4, seed=2))
    first, second = fleet.gateway(file), fleet.gateway(file, workers=2)
    with Loader(first.grpc, "it", 4, seed=1) as loader:
        list(loader)
    first.kill()
    with Loader(second.grpc, "it", 4, seed=2, timeout=20) as loader:
        assert digests(loader) == expected
    assert second.metric("cache_hits_total") >= 30 and second.metric("cache_misses_total") == 0


def test_a_rewritten_file_is_not_served_from_an_older_commands_cache(tmp_path):
    write_photos(tmp_path / "images", [(40, 40)] * 4, suffix="bmp")
    file = write_pipelines(tmp_path, it=folder_entry("image") | {"cache": "10MB"})
    older = cache_of(file)
    before = epochs(file, older, 1)
    shutil.copyfile(tmp_path / "images/000.bmp", tmp_path / "images/001.bmp")
    assert epochs(file, cache_of(file), 1) == epochs(file, PictureCache(), 1) != before


def write_pair(folder):
    """Uncompressed pairs from one archive have the same names, sizes and times."""
    for name, level in {"clean": 200, "noisy": 10}.items():
        (folder / name).mkdir()
        Image.new("RGB", (40, 40), (level,) * 3).save(photo := folder / name / "0.bmp")
        os.utime(photo, (10**9, 10**9))
    return folder / "clean", folder / "noisy"


def test_two_folders_that_differ_only_in_their_pixels_do_not_share_a_cache(tmp_path):
    entry = folder_entry("image", ".") | {"cache": "10MB"}
    files = [write_pipelines(each, it=entry) for each in write_pair(tmp_path)]
    clean, noisy = (Loader(file, "it", 1, normalize=False, workers=1) for file in files)
    with clean, noisy:
        assert [each.peek()["image"].max() for each in (clean, noisy)] == [200, 10]


def test_nor_do_they_share_batches_in_one_service(tmp_path, fleet):
    entries = {each.name: folder_entry("image", str(each)) for each in write_pair(tmp_path)}
    gateway = fleet.gateway(write_pipelines(tmp_path, **entries))
    clean, noisy = (Loader(gateway.grpc, name, 1, normalize=False) for name in entries)
    with clean, noisy:
        assert [each.peek()["image"].max() for each in (clean, noisy)] == [200, 10]


def test_a_very_thin_picture_is_not_resized_whole_for_the_cache(tmp_path):
    (tmp_path / "thin").mkdir()
    Image.fromarray(texture((400, 4))).save(tmp_path / "thin/0.png")
    entry = folder_entry("image", "thin", size=32, crop="random")
    file = write_pipelines(tmp_path, it=entry | {"cache": "10MB"})
    cache = cache_of(file)
    assert epochs(file, cache) == epochs(file, PictureCache()) and not cache.holds(0)


def test_local_mode_has_the_cache_and_the_same_fingerprints(tmp_path, figures):
    plain = write_pipelines(tmp_path, it=coco_entry(figures))
    queue, expected = open_pipeline(plain, "it").queue, epochs(plain, PictureCache(), 2)
    file = write_pipelines(tmp_path, it=coco_entry(figures) | {"cache": "100MiB"})
    assert open_pipeline(file, "it").queue == queue
    with Loader(file, "it", 4, seed=5, workers=2, normalize=False) as loader:
        assert digests(loader) + digests(loader) == expected


@pytest.mark.parametrize(
    ("size", "message"),
    [("much", "such as 512MiB"), (4, "1MB or more"), (True, "4GB"), ("900TB", "lower it")],
)
def test_a_wrong_size_is_refused(tmp_path, photos, size, message):
    file = write_pipelines(tmp_path, it=folder_entry("image", photos) | {"cache": size})
    with pytest.raises(Error, match=f"cache .*{message}"), Loader(file, "it", 4) as loader:
        loader.peek()


def test_a_cache_that_nothing_uses_is_pointed_out(tmp_path):
    pipeline = open_pipeline(write_pipelines(tmp_path, it=toy_entry() | {"cache": "1GB"}), "it")
    assert any("cache has no effect" in notice for notice in pipeline.notices())
    assert cache_memory(pipeline) is None
