"""The openpose recipe against the original loader, and against geometry."""

import json
import math
import random

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from batchwell_service.cli.figures import COCO_JOINTS
from batchwell_service.data.draws import sample_rng
from batchwell_service.data.imaging.color import shift_hsv
from tests.harness.batches import coco_entry, open_pipeline, undisturbed
from tests.harness.toy import write_pipelines

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")

FROM_COCO = [0, 15, 14, 17, 16, 5, 2, 6, 3, 7, 4, 11, 8, 12, 9, 13, 10]
MIRROR = [0, 1, 5, 6, 7, 2, 3, 4, 11, 12, 13, 8, 9, 10, 15, 14, 17, 16]


def samples(file, **options):
    for batch in undisturbed(file, "pose", 8, seed=11, options=options):
        for number in range(len(batch["index"])):
            yield {key: value[number] for key, value in batch.items()}


@pytest.fixture(scope="module")
def real_file(data, tmp_path_factory):
    return write_pipelines(tmp_path_factory.mktemp("real"), pose=coco_entry(data / "coco"))


@pytest.fixture(scope="module")
def real_samples(real_file):
    return list(samples(real_file))


@pytest.fixture(scope="module")
def original(data, reference):
    coco = data / "coco"
    return reference.openpose_dataset(coco / "annotations/person_keypoints.json", coco / "images")


def test_the_same_photos_are_selected(real_samples, original):
    in_row_order = sorted(real_samples, key=lambda sample: sample["index"])
    assert [sample["image_id"] for sample in in_row_order] == original.imgIds


def test_targets_are_the_originals(real_samples, original):
    canvas = np.empty((368, 368, 3))
    for sample in real_samples:
        poses = sample["keypoints"][sample["keypoints"][..., 2].any(axis=1)].astype(np.float64)
        heatmaps = original.generate_heatmaps_fast(canvas, poses, 7)
        assert np.abs(sample["heatmaps"] - heatmaps).max() < 1e-4
        assert np.abs(sample["pafs"] - original.generate_pafs_fast(canvas, poses, 8)).max() < 1e-4


def weights_by_the_rule(ignored, transform, size=(368, 368), stride=8):
    warped = cv2.warpAffine(ignored.astype(np.uint8) * 255, transform, size[::-1]) > 0
    dilated = cv2.dilate(warped.astype(np.uint8), np.ones((16, 16))).astype(np.float32)
    rows, columns = size[0] // stride, size[1] // stride
    return 1 - cv2.resize(dilated[: rows * stride, : columns * stride], (columns, rows))


def test_masks_follow_the_originals_rule(real_samples, original, reference):
    differing = masked = 0
    for sample in real_samples:
        ignored = reference.ignore_mask(original.train, int(sample["image_id"]))
        expected = weights_by_the_rule(ignored, sample["transform"])
        differing += np.count_nonzero(sample["ignore_mask"] != expected)
        masked += np.count_nonzero(expected < 1)
    # The batch's transform is float32, which can move a pixel that lies exactly on an edge.
    assert masked > 5000 and differing <= masked // 1000


def test_a_masks_folder_gives_the_same_batches(data, reference, real_samples, tmp_path):
    reference.write_ignore_masks(data / "coco/annotations/person_keypoints.json", tmp_path / "m")
    file = write_pipelines(tmp_path, pose=coco_entry(data / "coco", {"masks": "m"}))
    for ours, from_folder in zip(real_samples, samples(file), strict=True):
        assert np.array_equal(ours["ignore_mask"], from_folder["ignore_mask"])


def assert_transform_maps_annotations(all_samples, folder):
    coco, flips = COCO(folder / "annotations/person_keypoints.json"), set()
    for sample in all_samples:
        people = coco.imgToAnns[sample["image_id"]]
        people = [p for p in people if p["num_keypoints"] >= 5 and p["area"] > 1024]
        expected = np.zeros(sample["keypoints"].shape)
        expected[: len(people), FROM_COCO] = [np.reshape(p["keypoints"], (17, 3)) for p in people]
        has_neck = (expected[:, 2, 2] > 0) & (expected[:, 5, 2] > 0)
        expected[has_neck, 1] = (expected[has_neck, 2] + expected[has_neck, 5]) / 2
        expected[has_neck, 1, 2] = 2
        linear, shift = sample["transform"][:, :2], sample["transform"][:, 2]
        expected[..., :2] = (expected[..., :2] @ linear.T + shift) * (expected[..., 2:] > 0)
        flips.add(is_flipped := np.linalg.det(linear) < 0)
        expected = expected[:, MIRROR] if is_flipped else expected
        assert np.abs(sample["keypoints"] - expected).max() < 0.01
    assert flips == {True, False}


def test_the_transform_maps_real_annotations_onto_the_keypoints(real_samples, data):
    assert_transform_maps_annotations(real_samples, data / "coco")


def test_the_transform_maps_drawn_annotations_onto_the_keypoints(figures):
    assert_transform_maps_annotations(samples(figures / "pipelines.yaml"), figures)


def one_photo_set(folder, photo, keypoints, others=()):
    for name in ("images", "annotations"):
        (folder / name).mkdir()
    cv2.imwrite(str(folder / "images/a.bmp"), photo)
    people = [keypoints, *others]
    content = {
        "images": [{"id": 1, "file_name": "a.bmp"}],
        "annotations": [
            {"id": n, "image_id": 1, "category_id": 1, "area": 9e3, "keypoints": p.ravel().tolist()}
            for n, p in enumerate(people)
        ],
        "categories": [{"id": 1, "name": "person", "keypoints": COCO_JOINTS}],
    }
    (folder / "annotations/person_keypoints.json").write_text(json.dumps(content))
    return open_pipeline(write_pipelines(folder, pose=coco_entry(".")), "pose")


@pytest.mark.parametrize(
    "options", [{}, {"augment": False}, {"augment": False, "size": 150}, {"size": [301, 401]}]
)
def test_a_dot_lands_under_its_keypoint(tmp_path, options):
    keypoints = np.zeros((17, 3))
    keypoints[:5] = [
        (300.25, 200.5, 2),
        (380, 210, 2),
        (220.5, 190, 2),
        (310, 281, 1),
        (290, 120, 2),
    ]
    y, x = np.mgrid[:400, :600]
    glow = np.exp(-((x - keypoints[0, 0]) ** 2 + (y - keypoints[0, 1]) ** 2) / 50)
    pipeline = one_photo_set(tmp_path, (255 * glow).round().astype(np.uint8), keypoints)
    recipe = pipeline.variant({"color_probability": 0, "padding": 0, **options}).recipe
    for draw in range(25):
        sample = recipe.make(0, sample_rng(0, 0, draw))
        moments = cv2.moments(sample["image"][0])
        centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
        assert np.hypot(*(centre - sample["keypoints"][0, 0, :2])) < 0.1


@pytest.mark.parametrize(("size", "stride"), [([368, 368], 8), ([201, 333], 4), ([97, 64], 3)])
def test_any_size_and_stride(figures, size, stride):
    coco = COCO(figures / "annotations/person_keypoints.json")
    y, x = np.mgrid[: size[0] // stride, : size[1] // stride] * stride + (stride - 1) / 2
    for sample in samples(figures / "pipelines.yaml", size=size, stride=stride):
        assert sample["image"].shape == (3, *size) and sample["pafs"].shape == (38, *x.shape)
        noses = [nose for nose in sample["keypoints"][:, 0] if nose[2]]
        heat = np.max([np.exp(-((x - a) ** 2 + (y - b) ** 2) / 98) for a, b, _ in noses], axis=0)
        assert np.abs(sample["heatmaps"][0] - heat).max() < 1e-4
        assert np.allclose(sample["heatmaps"][18], 1 - sample["heatmaps"][:18].max(axis=0))
        people = coco.imgToAnns[sample["image_id"]]
        if not any(person["iscrowd"] for person in people):
            masks = [coco.annToMask(p) * (p["num_keypoints"] == 0) for p in people]
            expected = weights_by_the_rule(np.any(masks, axis=0), sample["transform"], size, stride)
            assert np.count_nonzero(np.abs(sample["ignore_mask"] - expected) > 1e-4) <= 1


def test_without_augmentation_the_whole_photo_fits_undistorted(figures):
    for sample in samples(figures / "pipelines.yaml", augment=False):
        photo = cv2.imread(str(figures / f"images/{sample['image_id']:012d}.jpg"))
        (scale, skew, x), (other_skew, y_scale, y) = sample["transform"]
        assert (skew, other_skew, y_scale) == (0, 0, scale)
        assert scale == pytest.approx(368 / max(photo.shape))
        assert min(x, y) - scale / 2 == pytest.approx(-0.5, abs=1e-4)
        assert sample["image"][:, 0, 0] == pytest.approx([127 / 255 - 0.5] * 3, abs=1e-6)
        middle = photo[photo.shape[0] // 2 - 50 :][:100, photo.shape[1] // 2 - 50 :][:, :100]
        inside = sample["image"][:, 155:213, 155:213].mean(axis=(1, 2))
        assert inside == pytest.approx(middle.mean(axis=(0, 1)) / 255 - 0.5, abs=0.01)  # BGR


def test_the_colour_shift_is_opencvs_with_a_hue_that_wraps():
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    for hue, saturation, value in [(0, 0, 0), (-10, 40, -30), (10, -40, 30), (90, 0, 0)]:
        hsv = cv2.cvtColor(pixels.astype(np.float32) / 255, cv2.COLOR_BGR2HSV)
        hsv += (2 * hue, saturation / 255, value / 255)
        hsv[..., 0] %= 360
        hsv[..., 1:] = hsv[..., 1:].clip(0, 1)
        planes = pixels.transpose(2, 0, 1).copy()
        shift_hsv(planes, hue, saturation, value)
        expected = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR) * 255
        assert np.abs(planes.transpose(1, 2, 0) - expected).max() < 0.51


def measured(pose, image, source):
    """Scale, angle, offset, flip and colour, as they show in a finished sample."""
    left, right = pose[5, :2], pose[2, :2]
    across, down = left - right, pose[8, :2] - right
    is_flipped = down @ across > 0  # the hip lies off to one side
    scale = np.hypot(*across) / np.hypot(*(source[5, :2] - source[6, :2]))
    angle = math.degrees(math.atan2(across[1], across[0])) * (-1 if is_flipped else 1)
    points = pose[pose[:, 2] > 0, :2]
    x, y = (points.min(axis=0) + points.max(axis=0)) / 2 - 183.5
    return (
        scale,
        angle,
        x,
        y,
        is_flipped,
        *cv2.cvtColor(image[184:185, 184:185], cv2.COLOR_BGR2HSV)[0, 0],
    )


def test_augmentation_follows_the_originals_distributions(tmp_path, original):
    from scipy import stats  # here, since every runner imports every module

    person = np.zeros((17, 3))
    for joint, x, y in [(0, 170, 30), (5, 270, 70), (6, 70, 70), (11, 250, 230), (12, 20, 230)]:
        person[joint] = x, y, 2
    photo = np.full((260, 290, 3), (60, 160, 110), np.uint8)
    recipe = one_photo_set(tmp_path, photo, person).default.recipe
    random.seed(0)
    np.random.seed(0)
    ours, theirs = [], []
    for draw in range(500):
        sample = recipe.make(0, sample_rng(0, 0, draw))
        ours.append(measured(sample["keypoints"][0], sample["image"].transpose(1, 2, 0), person))
        # In floats, since the original's integer keypoints are a fault that is left behind.
        poses = original.parse_annotation([{"keypoints": person.ravel()}]).astype(float)
        image, _, poses = original.augment_data(photo, np.zeros(photo.shape[:2], "f"), poses)
        theirs.append(measured(poses[0], image, person))
    ours, theirs = np.array(ours, float), np.array(theirs, float)
    for column, name in enumerate(["scale", "angle", "x", "y", "flip"]):
        assert stats.ks_2samp(ours[:, column], theirs[:, column]).pvalue > 0.01, name
    # Hue, saturation and value: how often they change, and by how much.
    plain = cv2.cvtColor(photo[:1, :1], cv2.COLOR_BGR2HSV)[0, 0]
    shifts = [(each[:, 5:] - plain)[(each[:, 5:] != plain).any(axis=1)] for each in (ours, theirs)]
    assert all(stats.binomtest(len(each), 500).pvalue > 0.01 for each in shifts)
    for column in range(3):
        assert stats.ks_2samp(shifts[0][:, column], shifts[1][:, column]).pvalue > 0.01
    assert np.abs(ours[:, 1]).max() <= 40 and 0.2 < ours[:, 4].mean() < 0.8


def test_each_person_is_the_focus_equally_often_and_sizes_bound_the_scale(tmp_path):
    from scipy import stats  # here, since every runner imports every module

    def person(x, side):
        keypoints = np.zeros((17, 3))
        keypoints[:5] = [
            (x + side * a, 20 + side * b, 2) for a, b in [(0, 0), (1, 1), *[(0, 1)] * 3]
        ]
        return keypoints

    photo = np.zeros((300, 700, 3), np.uint8)
    pipeline = one_photo_set(tmp_path, photo, person(10, 59), [person(400, 239)])
    recipe = pipeline.variant({"size": 32, "max_offset": 0, "max_rotation": 0}).recipe
    made = [recipe.make(0, sample_rng(0, 0, draw)) for draw in range(300)]
    on_first = sum(np.abs(s["keypoints"][0, 0, :2] - 15.5).max() < 60 for s in made)
    assert stats.binomtest(on_first, 300).pvalue > 0.01
    low, high = 64 / math.hypot(60, 60), 512 / math.hypot(240, 240)
    scales = [sample["transform"][1, 1] for sample in made]
    assert stats.kstest(scales, stats.uniform(low, high - low).cdf).pvalue > 0.01


def test_filler_rows_carry_no_loss(figures):
    *_, last = undisturbed(figures / "pipelines.yaml", "pose", 5, world_size=2, rank=1)
    assert last["valid"].tolist() == [True, True, False, False, False]
    assert last["ignore_mask"].any(axis=(1, 2)).tolist() == last["valid"].tolist()
