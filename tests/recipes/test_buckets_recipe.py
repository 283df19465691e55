"""Which bucket a picture gets, and what its sample holds."""

import json

import numpy as np
import pytest
from PIL import Image

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.imaging.resize import covering
from tests.harness.pictures import Stream, folder_entry, mixed_sizes, texture, write_photos
from tests.harness.processes import run_batchwell


@pytest.fixture
def stream(tmp_path):
    def make(sizes=(), caption=None, **options):
        write_photos(tmp_path / "images", sizes, caption)
        return Stream(tmp_path, folder_entry("buckets", **options))

    return make


def buckets_of(made):
    return {tuple(size) for size in made.pipeline.default.recipe.meta()["buckets"]}


def shapes_by_row(made):
    return {int(batch["index"][0]): batch["image"].shape[2:] for batch in made.batches()}


def test_ratios_densities_and_factor_give_the_sizes(stream):
    options = {"density": [4096, 16384], "ratios": [1, "16:9"], "factor": 16}
    wide = {(64, 64), (48, 80), (128, 128), (96, 160)}
    assert buckets_of(stream([(9, 9)], **options, reverse_list=False)) == wide
    assert buckets_of(stream(**options)) == wide | {(80, 48), (160, 96)}


def test_a_resolution_gives_kohyas_buckets(stream):
    wide = [(256, 832), (256, 896), (256, 960), (256, 1024), (320, 704), (320, 768), (384, 640)]
    wide += [(448, 576), (512, 512)]
    assert buckets_of(stream([(9, 9)], resolution=512)) == {*wide, *(size[::-1] for size in wide)}
    narrow = buckets_of(stream(resolution=512, min_side=448, max_side=576))
    assert narrow == {(448, 576), (576, 448), (512, 512)}


def test_a_list_is_searched_by_ratio_and_then_by_area(stream):
    made = stream([(20, 21), (70, 66), (90, 200)], buckets=[[16, 16], [64, 64], [16, 32]])
    assert shapes_by_row(made) == {0: (16, 16), 1: (64, 64), 2: (16, 32)}


def test_i2_a_jpeg_stored_sideways_is_upright_in_a_portrait_bucket(stream, tmp_path):
    stored = np.zeros((64, 96, 3), np.uint8)
    stored[:, :48] = 255  # the left half, which orientation 6 turns to the top
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "images").mkdir()
    Image.fromarray(stored).save(tmp_path / "images/a.jpg", exif=exif)
    (batch,) = stream(density=96 * 64).batches()
    assert batch["original_size"].tolist() == [[96, 64]]
    assert batch["image"].shape[2] > batch["image"].shape[3]
    assert batch["image"][0, :, :30].min() > 0.95 and batch["image"][0, :, -30:].max() < 0.05


@pytest.mark.parametrize("way", [{"resolution": 512}, {"density": 512**2, "factor": 64}])
def test_i5_a_strip_thinner_than_the_step_has_no_side_of_0(stream, way):
    made = stream([(50, 500), (500, 50), (1, 1)], upscale=False, **way)
    assert shapes_by_row(made) == {0: (64, 448), 1: (448, 64), 2: (64, 64)}
    assert "3 pictures, such as '000.png', have a side under factor" in made.pipeline.notices()[-1]


def test_without_upscale_no_picture_is_enlarged(stream):
    sizes = [*mixed_sizes(30), (17, 23), (30, 700), (130, 130)]
    options = {"density": [64**2, 160**2], "p_random_ratio": 0.3, "max_crop": 1}
    batches = stream(sizes, upscale=False, **options).batches(4, epochs=2)
    assert all((batch["target_size"] <= batch["original_size"]).all() for batch in batches)
    assert all((batch["target_size"] % 8 == 0).all() for batch in batches)
    assert sum(len(batch["index"]) for batch in batches) == 2 * len(sizes)


@pytest.mark.parametrize("crop", ["center", "random", "smart"])
def test_i7_crop_top_left_reproduces_the_pixels_after_a_flip(stream, tmp_path, crop):
    ramp = Image.fromarray(np.tile(np.arange(251, dtype=np.uint8), (100, 1))).convert("RGB")
    (tmp_path / "images").mkdir()
    ramp.save(tmp_path / "images/ramp.png")
    directions = set()
    for batch in stream(buckets=[[40, 49]], hflip=True, crop=crop).batches(epochs=16):
        assert batch["original_size"].tolist() == [[100, 251]]
        assert batch["target_size"].tolist() == [[40, 49]]
        image, (top, left) = batch["image"][0, 0] * 255, batch["crop_top_left"][0]
        direction = 1 if image[0, 0] < image[0, -1] else -1
        whole = ramp.resize(covering((100, 251), (40, 49))[::-1], Image.BILINEAR)
        expected = np.asarray(whole)[:, ::direction, 0][top : top + 40, left : left + 49]
        assert np.abs(image - expected).max() < 1.01  # a pixel further is 2.5 levels
        directions.add(direction)
    assert directions == {1, -1}


def test_smart_crop_finds_the_subject_and_jitters_as_asked(stream, tmp_path):
    pixels = np.full((100, 400, 3), 120, np.uint8)
    pixels[30:70, 90:130] = texture((40, 40))
    (tmp_path / "images").mkdir()
    Image.fromarray(pixels).save(tmp_path / "images/a.png")
    made = stream(buckets=[[100, 100]], crop="smart", randomize_p=0.5, randomize_q=0.1)
    focus = made.batches(options={"augment": False})[0]["crop_top_left"][0, 1]
    assert focus <= 90 and focus + 100 >= 130
    shifts = np.array([batch["crop_top_left"][0, 1] - focus for batch in made.batches(epochs=100)])
    assert 35 < np.count_nonzero(shifts) < 65
    assert -40 <= shifts.min() < -30 and 30 < shifts.max() <= 40


def test_smart_crop_of_a_blank_picture_is_its_centre(stream, tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("RGB", (90, 30), "teal").save(tmp_path / "images/a.png")
    (batch,) = stream(buckets=[[30, 30]], crop="smart", randomize_p=0).batches()
    assert batch["crop_top_left"].tolist() == [[0, 30]]


def test_captions_change_only_when_asked(stream):
    caption = "ohwx,  a ,b, c"
    made = stream([(9, 9)], caption, buckets=[[8, 8]])

    def captions(**options):
        return [batch["caption"][0] for batch in made.batches(epochs=80, options=options)]

    assert set(captions()) == {caption}
    assert set(captions(shuffle_tags=True, caption_dropout=1, augment=False)) == {caption}
    assert 10 < captions(caption_dropout=0.25).count("") < 30
    orders = {tuple(each.split(", ")) for each in captions(shuffle_tags=True, keep_tokens=1)}
    assert len(orders) == 6
    assert all(tags[0] == "ohwx" and sorted(tags[1:]) == ["a", "b", "c"] for tags in orders)


def test_other_fields_are_carried_along(stream, tmp_path):
    folder = write_photos(tmp_path / "images", [(9, 9)] * 2)
    lines = [{"file_name": "000.png", "score": 6.5, "tags": ["a"]}, {"file_name": "001.png"}]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (batch,) = stream(buckets=[[8, 8]]).batches(2)
    assert (batch["score"], batch["tags"]) == ([6.5, None], [["a"], None])
    assert batch["caption"] == ["", ""]


def test_a_file_without_a_size_is_a_bad_sample_in_the_fullest_bucket(stream, tmp_path):
    folder = write_photos(tmp_path / "images", [(20, 40), (20, 40), (40, 20)])
    (folder / "broken.png").write_bytes(b"no picture")
    made = stream(buckets=[[8, 16], [16, 8]])
    assert "'broken.png'" in " ".join(made.pipeline.notices())
    wide = next(batch for batch in made.batches(3) if batch["image"].shape[2:] == (8, 16))
    assert wide["valid"].tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"density": 64}, "a density counts pixels"),
        ({"density": 4096, "resolution": 64}, "density and resolution both choose"),
        ({"buckets": [512, 768]}, r"\[height, width\] pairs"),
        ({"buckets": [[100, 64]], "factor": 64}, "no multiple of factor"),
        ({"ratios": ["1/0"]}, "a ratio is from"),
        ({"ratios": []}, "ratios is"),
        ({"min_side": 64}, "need a resolution"),
        ({"resolution": 32}, "square of side 0"),
        ({"resolution": 512, "max_side": 256}, "max_side"),
    ],
)
def test_options_that_cannot_work_are_refused(stream, options, message):
    with pytest.raises(InvalidInput, match=message):
        stream([(9, 9)], **options)


def test_check_prints_the_table_and_preview_shows_a_batch(stream, tmp_path):
    made = stream([(40, 40)] * 3 + [(40, 50)], "a caption", buckets=[[32, 32], [32, 40]])
    check = run_batchwell("check", made.file, "--batch-size", 2, "--world-size", 2)
    assert check.returncode == 0, check.stderr
    lines = [" ".join(line.split()) for line in check.stdout.splitlines()]
    assert "32x32 4 1 0 1 0 5.0% 20.0% 0" in lines
    assert "cropped away: 5.0% of a picture on average, 20.0% at most" in lines
    assert "merged: 1 from 32x40 into 32x32" in lines

    preview = run_batchwell("preview", made.file, "it", "-o", tmp_path / "sheet.png")
    assert preview.returncode == 0, preview.stderr
    assert "height x width" in preview.stdout and "cropped away" in preview.stdout
    tile = np.asarray(Image.open(tmp_path / "sheet.png"), int)[36:292, :256]
    colours = [texture(size, n).mean((0, 1)) for n, size in enumerate([(40, 40)] * 3 + [(40, 50)])]
    assert np.abs(np.array(colours) - tile.mean((0, 1))).max(1).min() < 6


def test_a_bad_file_alone_in_its_bucket_gets_a_stand_in_of_that_shape(stream, tmp_path):
    folder = write_photos(tmp_path / "images", [(200, 400), (400, 200)], suffix="jpg")
    whole = (folder / "001.jpg").read_bytes()
    (folder / "001.jpg").write_bytes(whole[: len(whole) * 6 // 10])
    _, tall = stream(buckets=[[8, 16], [16, 8]]).batches()
    assert (tall["image"].shape, tall["valid"].tolist()) == ((1, 3, 16, 8), [False])


def with_weights():
    return [{"image": texture((20, 20)), "weights": np.full(2, n), "box": [n, 1]} for n in range(3)]


def test_a_datasets_arrays_are_stacked_and_its_other_fields_listed(tmp_path):
    source = {"type": "python", "factory": f"{__name__}:with_weights", "unrelated": ["box"]}
    made = Stream(tmp_path, {"source": source, "recipe": {"type": "buckets", "density": 1024}})
    (batch,) = made.batches(3)
    assert batch["weights"].tolist() == [[0, 0], [1, 1], [2, 2]]
    assert batch["box"] == [[0, 1], [1, 1], [2, 1]]
