import numpy as np
import pytest
from PIL import Image

from batchwell import Loader
from batchwell.wire.errors import InvalidInput
from batchwell_service.data.imaging.picture import Opened, Picture
from batchwell_service.data.imaging.resize import Window, covering, cut
from tests.harness.batches import coco_entry, digests
from tests.harness.image_sets import pixels_of
from tests.harness.pictures import Stream, folder_entry, psnr, texture, write_photos

SIZES = [(60, 80), (90, 50), (33, 33), (20, 200)]


@pytest.fixture
def stream(tmp_path):
    def make(sizes=SIZES, suffix="png", **options):
        write_photos(tmp_path / "images", sizes, suffix=suffix)
        return Stream(tmp_path, folder_entry("image", **options))

    return make


def resized(pixels, size, method=Image.BILINEAR):
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], method))


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
def test_each_filter_gives_pillows_pixels_for_any_window(name):
    rng = np.random.default_rng(0)
    for _ in range(60):
        size, whole = (tuple(rng.choice([1, 2, 7, 40, 61, 300], 2).tolist()) for _ in range(2))
        top, left = rng.integers(0, whole).tolist()
        part = tuple(rng.integers(1, (whole[0] - top + 1, whole[1] - left + 1)).tolist())
        pixels = texture(size) // 2 + 60  # so that no overshoot is clipped between the passes
        ours = cut(
            Opened(Picture.of(pixels), size), Window(whole, (top, left), part), name
        ).transpose(1, 2, 0)
        theirs = resized(pixels, whole, Image.Resampling[name.upper()])
        theirs = theirs[top : top + part[0], left : left + part[1]]
        assert np.abs(ours.astype(int) - theirs).max() <= 2, (size, whole)


def test_native_sizes_come_untouched_and_as_a_list(stream):
    (batch,) = stream().batches(4)
    assert set(batch) == {"image", "label", "path", "index", "valid"}
    assert batch["path"] == ["000.png", "001.png", "002.png", "003.png"]
    assert batch["label"].dtype == np.int64
    assert isinstance(batch["image"], list)
    for number, image in enumerate(batch["image"]):
        assert image.dtype == np.float32
        assert np.allclose(image.transpose(1, 2, 0), texture(SIZES[number], number) / 255)


def test_equal_sizes_are_stacked_and_mean_and_std_follow_the_channel_order(stream):
    mean, std = [0.1, 0.2, 0.3], [0.5, 1, 2]
    (batch,) = stream([(8, 9)] * 2, channel_order="bgr", mean=mean, std=std).batches(2)
    assert batch["image"].shape == (2, 3, 8, 9)
    expected = (texture((8, 9))[..., ::-1] / 255 - mean) / std
    assert np.allclose(batch["image"][0].transpose(1, 2, 0), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "whole", "corner", "size"),
    [
        ({"size": 30}, (30, 40), (0, 5), (30, 30)),
        ({"size": [20, 40]}, (30, 40), (5, 0), (20, 40)),
        ({"size": 24, "resize": 30}, (30, 40), (3, 8), (24, 24)),
        ({"resize": 90}, (90, 120), (0, 0), (90, 120)),
    ],
)
def test_size_and_resize(stream, options, whole, corner, size):
    (ours,) = stream([(60, 80)], **options).pixels()
    theirs = resized(texture((60, 80)), whole)[corner[0] :, corner[1] :][: size[0], : size[1]]
    assert psnr(ours, theirs) > 50


def test_random_crops_and_flips_reach_every_place(stream):
    source = texture((8, 10))
    views = {
        source[:, left : left + 8][:, ::direction].tobytes()
        for left in range(3)
        for direction in (1, -1)
    }
    made = stream([(8, 10)], size=8, crop="random", hflip=True).pixels(epochs=60)
    assert {image.tobytes() for image in made} == views


def test_random_resized_boxes_keep_to_their_area_and_ratio(tmp_path):
    (tmp_path / "images").mkdir()
    y, x = np.mgrid[:200, :250].astype(np.uint8)
    Image.fromarray(np.dstack([y, x, x])).save(tmp_path / "images/a.png")
    options = {"size": 64, "crop": "random_resized", "crop_area": [0.2, 0.5]}
    made = Stream(tmp_path, folder_entry("image", **options)).pixels(epochs=100)
    heights, widths = np.array([np.ptp(image, (0, 1))[:2] / 63 * 64 for image in made]).T
    areas, ratios = heights * widths / (200 * 250), widths / heights
    assert 0.19 < areas.min() < 0.24 and 0.46 < areas.max() < 0.51
    assert 0.73 < ratios.min() < 0.8 and 1.25 < ratios.max() < 1.36


def test_a_strip_that_holds_no_box_is_cropped_at_its_centre(stream):
    (ours,) = stream([(6, 900)], size=[6, 8], crop="random_resized").pixels()
    assert np.array_equal(ours, texture((6, 900))[:, 446:454])


def test_without_augmentation_every_crop_is_the_centre(stream):
    plain = digests(stream(size=16).batches())
    for crop in ("random", "random_resized"):
        random = stream(size=16, crop=crop, hflip=True)
        assert digests(random.batches(options={"augment": False})) == plain


def test_a_large_jpeg_that_is_decoded_reduced_keeps_its_geometry(stream, tmp_path):
    made = stream([(1001, 1503)], "jpg", size=60)
    assert pixels_of(made.pipeline.source, 0, (0, 0, 0), (60, 60)).shape == (126, 188, 3)
    whole = covering((1001, 1503), (60, 60))
    theirs = resized(np.asarray(Image.open(tmp_path / "images/000.jpg")), whole)[:, 15:75]
    assert psnr(made.pixels()[0], theirs) > 45


def test_labels_captions_repeats_and_the_background(tmp_path):
    write_photos(tmp_path / "images/cat", [(8, 8)], caption="a cat")
    (tmp_path / "images/dog").mkdir()
    Image.new("RGBA", (8, 8), (255, 0, 0, 0)).save(tmp_path / "images/dog/clear.png")
    entry = folder_entry("image", background=[0, 10, 200])
    entry["source"]["repeats"] = 2
    made = Stream(tmp_path, entry)
    (batch,) = made.batches(4, normalize=False)
    assert batch["label"].tolist() == [0, 0, 1, 1]
    assert batch["caption"] == ["a cat", "a cat", "", ""]
    assert batch["image"][3, :, 0, 0].tolist() == [0, 10, 200]
    assert made.pipeline.default.recipe.meta()["classes"] == ["cat", "dog"]


def test_a_validation_stream_of_plain_pixels_reaches_a_trainer(figures, tmp_path):
    options = {"type": "image", "only_annotated": True, "layout": "hwc", "channel_order": "bgr"}
    made = Stream(tmp_path, coco_entry(figures, **options))
    source = made.pipeline.source
    with Loader(str(made.file), "it", 5, shuffle=False, workers=1) as loader:
        seen = {
            int(image_id): image
            for batch in loader
            for image_id, image in zip(batch["image_id"], batch["image"], strict=True)
        }
    annotated = np.flatnonzero(np.diff(source.poses.people.starts))
    assert list(seen) == source.poses.image_ids[annotated].tolist()
    for item, image in zip(annotated, seen.values(), strict=True):
        assert image.dtype == np.uint8
        assert np.array_equal(image, pixels_of(source, item))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": "random"}, "needs a size"),
        ({"size": 32, "resize": 16}, "resize 16 is under size 32"),
        ({"size": 8, "crop_area": [0.9, 0.1]}, "lower number first"),
        ({"layout": "hwc", "mean": 0.5}, "remove mean and std"),
        ({"only_annotated": True}, "needs a source of type coco"),
        ({"size": 0}, "size is 0"),
    ],
)
def test_options_that_cannot_work_are_refused(stream, options, message):
    with pytest.raises(InvalidInput, match=message):
        stream(**options)


def test_a_source_without_pictures_is_refused(tmp_path):
    entry = {"source": {"type": "tests.harness.toy:Count"}, "recipe": {"type": "image"}}
    with pytest.raises(InvalidInput, match="needs pictures"):
        Stream(tmp_path, entry)
