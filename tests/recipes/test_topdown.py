import json

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from batchwell import Error, Loader, pose
from batchwell_service.data.draws import sample_rng
from batchwell_service.data.poses.joint_names import COCO_JOINTS, body_halves
from batchwell_service.preview.contact_sheet import write_contact_sheet
from batchwell_service.preview.panels import pictures
from batchwell_service.recipes.topdown.crop import Crop, Halves, augmented
from batchwell_service.recipes.topdown.options import TopDownOptions
from batchwell_service.recipes.topdown.targets import Encoder
from tests.harness.batches import coco_entry, undisturbed
from tests.harness.pose_sets import Opened, person, write_coco
from tests.harness.toy import write_pipelines

KINDS = {
    "msra": {"target": "msra"},
    "unbiased": {"target": "msra", "unbiased": True},
    "udp": {"target": "udp"},
    "simcc": {"target": "simcc"},
}


@pytest.fixture
def drawn(figures, tmp_path):
    return Opened(tmp_path, coco_entry(figures)["source"])


def encode(points, **options):
    return Encoder(TopDownOptions(**options), len(points)).encode(np.array(points, np.float32))


def bell(cells, centre, sigma):
    return np.exp(-((np.arange(cells) - centre) ** 2) / (2 * sigma**2))


@pytest.mark.parametrize(
    ("kind", "x", "y", "is_windowed"),
    [
        ("msra", 10, 21, True),
        ("unbiased", 41.3 / 4, 82.6 / 4, False),
        ("udp", 41.3 * 47 / 191, 82.6 * 63 / 255, True),
    ],
)
def test_heatmaps_are_the_gaussians_of_their_definition(kind, x, y, is_windowed):
    across, down = bell(48, x, 2), bell(64, y, 2)
    if is_windowed:
        across, down = (
            across * (abs(np.arange(48) - round(x)) <= 6),
            down * (abs(np.arange(64) - round(y)) <= 6),
        )
    maps = encode([[41.3, 82.6, 1], [41.3, 82.6, 0]], **KINDS[kind])["heatmaps"]
    np.testing.assert_allclose(maps, [np.outer(down, across), np.zeros((64, 48))], atol=1e-5)


def test_simcc_labels_are_the_gaussians_of_their_definition():
    labels = encode([[41.3, 82.6, 2]], target="simcc", sigma=(4.9, 5.66), simcc_normalize=False)
    np.testing.assert_allclose(labels["simcc_x"][0], bell(384, 83, 4.9), atol=1e-5)
    np.testing.assert_allclose(labels["simcc_y"][0], bell(512, 165, 5.66), atol=1e-5)
    assert encode([[41.3, 82.6, 2]], target="simcc")["simcc_y"].sum() == pytest.approx(1, abs=1e-5)
    smoothed = encode(
        [[41.3, 82.6, 2]], target="simcc", simcc_smoothing="standard", label_smoothing=0.1
    )
    assert (smoothed["simcc_x"][0, 83], smoothed["simcc_x"].sum()) == pytest.approx((0.9, 1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_joint_loses_its_weight_when_its_gaussian_leaves_the_input(kind):
    points = [[-5, 50, 2], [-60, 50, 2], [50, 300, 2], [1e30, -1e30, 2], [50, 50, 0]]
    sample = encode(points, **KINDS[kind])
    assert sample.pop("keypoint_weights").tolist() == [1, 0, 0, 0, 0]
    assert all(target[0].any() and not target[1:].any() for target in sample.values())


@pytest.mark.parametrize(("target", "span"), [("msra", [192, 256]), ("udp", [191, 255])])
def test_the_padded_box_fills_the_input(tmp_path, target, span):
    batch = Opened(tmp_path, write_coco(tmp_path), target=target).batch(augment=False)
    half = np.array([125, 125 * 256 / 192]) / 2  # the box is 100 wide, around (75, 55)
    corners = np.array([-half, half]) + np.array([75, 55])
    transform = batch["transform"][0]
    np.testing.assert_allclose(
        corners @ transform[:, :2].T + transform[:, 2], [[0, 0], span], atol=1e-3
    )


def test_pixels_under_the_keypoints_are_the_photos(tmp_path):
    """The photo's blue is its x and its green its y."""
    pipeline = Opened(tmp_path, write_coco(tmp_path), min_scale=1.5, max_scale=2)
    written, flips = np.reshape(person()["keypoints"], (3, 3)), set()
    for batch in pipeline.batches(epochs=12):
        x, y = batch["keypoints"][0, :, :2].round().astype(int).T
        is_flipped = np.linalg.det(batch["transform"][0, :, :2]) < 0
        expected = written[[0, 2, 1] if is_flipped else [0, 1, 2], :2]
        np.testing.assert_allclose(batch["image"][0, :0:-1, y, x], expected, atol=1)
        mapped = pose.to_photo(batch["keypoints"], batch["transform"], pipeline.meta)
        np.testing.assert_allclose(mapped[0], written, atol=1e-3)
        flips.add(is_flipped)
    assert len(flips) == 2


def test_augmentation_has_mmposes_distributions():
    box, joints = Crop(0, 0, 100, 200), np.reshape(person(17)["keypoints"], (17, 3))
    options, halves = TopDownOptions(half_body_probability=0), Halves(*body_halves(COCO_JOINTS))
    rngs = [sample_rng(0, 0, draw) for draw in range(3000)]
    x, y, width, _, degrees, flipped = np.array(
        [augmented(box, joints, halves, True, options, rng) for rng in rngs]
    ).T
    shares = [flipped.mean(), (x != 0).mean(), (degrees != 0).mean()]
    np.testing.assert_allclose(shares, [0.5, 0.3, 0.6], atol=0.03)
    for values, limit in (
        (x[x != 0], 16),
        (y[y != 0], 32),
        (width - 100, 50),
        (degrees[degrees != 0], 80),
    ):
        assert 0.97 * limit < abs(values).max() <= limit
        assert values.std() == pytest.approx(0.54 * limit, rel=0.05)  # a normal cut at 1 sigma

    options = TopDownOptions(shift_probability=0, scale_probability=0)
    crops = np.array([augmented(box, joints, halves, True, options, rng)[:4] for rng in rngs])
    for half, share in ((joints[:11, :2], 0.3 * 0.7), (joints[11:, :2], 0.3 * 0.3)):
        expected = [*half.mean(axis=0), *1.5 * np.ptp(half, axis=0)]
        assert np.isclose(crops, expected).all(axis=1).mean() == pytest.approx(share, abs=0.025)
    joints[:9, 2] = 0
    assert {augmented(box, joints, halves, True, options, rng)[:4] for rng in rngs[:50]} == {
        box[:4]
    }


def test_colour_changes_only_the_pixels(tmp_path):
    pipeline = Opened(tmp_path, write_coco(tmp_path))
    plain, recolored = pipeline.batch(), pipeline.batch(color_probability=1)
    assert [key for key in plain if not np.array_equal(plain[key], recolored[key])] == ["image"]


def test_images_are_rgb_with_imagenets_statistics(tmp_path):
    file = Opened(tmp_path, write_coco(tmp_path), augment=False).file
    centre = next(undisturbed(file, "p", 1))["image"][0, :, 128, 96]
    expected = (np.array([130, 55, 75]) - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]
    np.testing.assert_allclose(centre, expected, atol=1e-5)


def test_weights_follow_joint_weights_and_are_zero_for_repeats(tmp_path):
    pipeline = Opened(tmp_path, write_coco(tmp_path), augment=False, joint_weights={"nose": 1.5})
    assert pipeline.batch()["keypoint_weights"].tolist() == [[1.5, 1, 1]]
    assert pipeline.batch(joint_weights=[1, 2, 3])["keypoint_weights"].tolist() == [[1, 2, 3]]
    repeat = next(undisturbed(pipeline.file, "p", 1, rank=1, world_size=2))
    assert not repeat["valid"].any() and not repeat["keypoint_weights"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "udp", "unbiased": True}, "unbiased is for target msra"),
        ({"sigma": [2, 3]}, "only target simcc"),
        ({"stride": 100}, "stride 100"),
        ({"joint_weights": [1, 2]}, "2 values for 3 joints"),
        ({"lower_body": ["knee"]}, "lower_body names 'knee'"),
        ({"min_box_score": 0.5}, "'detections'"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(Error, match=message):
        Opened(tmp_path, write_coco(tmp_path), **options)


@pytest.mark.parametrize(
    ("kind", "pixels"), [("msra", 3), ("unbiased", 0.01), ("udp", 0.05), ("simcc", 0.25)]
)
def test_decoding_finds_the_keypoints_again(figures, tmp_path, kind, pixels):
    pipeline = Opened(tmp_path, coco_entry(figures)["source"], **KINDS[kind])
    batch = next(pipeline.batches(8))
    assert {key: list(batch[key].shape[1:]) for key in pipeline.meta["shapes"]} == pipeline.meta[
        "shapes"
    ]
    points = batch["keypoints"][..., :2]
    is_inside = ((points > 40) & (points < [150, 210])).all(axis=2)
    decoded = pose.decode(batch, pipeline.meta)
    assert is_inside.sum() > 40
    assert np.abs(decoded[..., :2] - points)[is_inside].max() <= pixels
    assert not decoded[batch["keypoint_weights"] == 0].any()


def test_the_helpers_take_tensors_and_refuse_other_shapes(drawn):
    torch, batch = pytest.importorskip("torch"), next(drawn.batches(2))
    outputs = {"heatmaps": torch.tensor(batch["heatmaps"], requires_grad=True)}
    assert np.array_equal(pose.decode(outputs, drawn.meta), pose.decode(batch, drawn.meta))
    with pytest.raises(Error, match=r"give \(B, 17, 64, 48\)"):
        pose.decode({"heatmaps": batch["heatmaps"][0]}, drawn.meta)


def average_precisions(folder, scratch, guesses=(False,), **options):
    """Streams the set, decodes its targets, and scores them on the people who were streamed."""
    file = write_pipelines(scratch, people=coco_entry(folder, type="topdown", **options))
    results, streamed = {guess: [] for guess in guesses}, set()
    with Loader(
        file, "people", 32, options={"augment": False}, workers=1, normalize=False
    ) as loader:
        for batch in loader:
            decoded = pose.decode(batch, loader.meta)
            for guess in guesses:
                keypoints = pose.guess_missing(decoded, loader.meta) if guess else decoded
                results[guess] += pose.coco_results(
                    pose.to_photo(keypoints, batch["transform"], loader.meta), batch
                )
            streamed.update(batch["annotation_id"].tolist())
    truth = COCO(folder / "annotations/person_keypoints.json")
    assert streamed == {key for key, each in truth.anns.items() if each["num_keypoints"]}
    return {guess: scored(truth, each, scratch) for guess, each in results.items()}


def scored(truth, results, scratch):
    pose.write_results(results, scratch / "results.json")
    evaluation = COCOeval(truth, truth.loadRes(str(scratch / "results.json")), "keypoints")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def test_cocoeval_scores_decoded_targets_of_drawn_figures(figures, tmp_path):
    assert average_precisions(figures, tmp_path, target="simcc")[False] >= 0.98


@pytest.mark.parametrize(
    ("target", "padding", "least"),  # the least score without and with guesses
    [
        ("udp", 1.25, {False: 0.98, True: 0.98}),
        ("udp", 1.5, {False: 0.99}),
        # 28 joints lie too far outside the input for a target.
        ("simcc", 1.25, {False: 0.965, True: 0.98}),
        ("simcc", 1.5, {False: 0.99}),
    ],
)
def test_cocoeval_scores_decoded_targets_of_real_photos(data, tmp_path, target, padding, least):
    scores = average_precisions(data / "coco", tmp_path, least, target=target, box_padding=padding)
    assert all(scores[guess] >= least[guess] for guess in least), scores


@pytest.mark.parametrize(("target", "below"), [("simcc", 256 + 9), ("udp", 256 + 24)])
def test_a_joint_with_an_empty_map_is_guessed_below_its_neighbours(tmp_path, target, below):
    source = write_coco(tmp_path, joints=["a", "b", "c", "d"], skeleton=[[1, 2], [3, 4]])
    meta = Opened(tmp_path, source, target=target).meta
    none, a, c = [0, 0, 0], [10, 20, 0.5], [30, 40, 0.5]
    decoded = np.array([[a, none, c, none], [a, c, none, none], [none] * 4], np.float32)
    assert pose.guess_missing(decoded, meta).tolist() == [
        [a, [10, below, 0], c, [30, below, 0]],
        [a, c, [20, below, 0], [20, below, 0]],
        [none] * 4,
    ]
    assert not decoded[0, 1].any()
    with pytest.raises(Error, match=r"\(B, 4, 3\)"):
        pose.guess_missing(decoded[0], meta)
    with pytest.raises(Error, match="needs a topdown pipeline"):
        pose.guess_missing(decoded, {"recipe": "image", "options": {}})


def test_a_detectors_boxes_become_the_rows(tmp_path):
    source = write_coco(tmp_path, []) | {"detections": "boxes.json"}
    box = {"image_id": 2, "category_id": 1, "bbox": [100, 20, 90, 40], "score": 0.5}
    boxes = [
        box,
        box | {"category_id": 3},
        box | {"image_id": 9},
        box | {"image_id": 1, "score": 0.25},
    ]
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    pipeline = Opened(tmp_path, source)
    batch = pipeline.batch()
    assert (batch["image_id"].tolist(), batch["annotation_id"].tolist()) == ([1, 2], [3, 0])
    assert not batch["keypoint_weights"].any()
    assert (
        "another category_id than 1" in pipeline.notices and "box 2 of image 9" in pipeline.notices
    )
    centres = pose.to_photo(np.tile([96, 128, 0.5], (2, 3, 1)), batch["transform"], pipeline.meta)
    (result,) = pose.coco_results(centres, batch | {"valid": np.array([False, True])})
    assert result == {
        "image_id": 2,
        "category_id": 1,
        "keypoints": [145, 40, 0.5] * 3,
        "score": 0.25,
    }

    sure = Opened(tmp_path, source, min_box_score=0.3)
    assert list(sure.left_out.values()) == [1] and sure.batch()["image_id"].tolist() == [2]
    (tmp_path / "boxes.json").write_text(json.dumps([box | {"bbox": [1, 2, 3, 4]}]))
    assert (
        Opened(tmp_path, source).pipeline.default.plan_fingerprint
        != sure.pipeline.default.plan_fingerprint
    )
    (tmp_path / "boxes.json").write_text(json.dumps(boxes[1:3]))
    with pytest.raises(Error, match=r"no usable box \(1 have another category_id"):
        Opened(tmp_path, source)


@pytest.mark.parametrize("target", ["msra", "udp", "simcc", "none"])
def test_previews_draw_each_target_at_the_keypoints(tmp_path, target):
    pipeline = Opened(tmp_path, write_coco(tmp_path), target=target, augment=False)
    batch = pipeline.batch()
    panels = pictures(batch, pipeline.meta)[0]
    x, y = batch["keypoints"][0, :, :2].round().astype(int).T
    assert panels.pop("keypoints")[y, x].tolist() == [[0, 255, 255], [0, 255, 0], [0, 0, 255]]
    for panel in panels.values():  # hot is red and cold is blue
        assert (panel[y, x, 2] > panel[y, x, 0]).all() and panel[5, 5, 2] < panel[5, 5, 0]
    write_contact_sheet(batch, pipeline.meta, tmp_path / "sheet.png")
    assert cv2.imread(str(tmp_path / "sheet.png")).shape[1] == 260 * (1 + (target != "none"))
