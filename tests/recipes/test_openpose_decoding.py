"""From the openpose recipe's targets back to people, and on to pycocotools."""

import json

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from batchwell import Error, pose
from batchwell_service.data.poses.joint_names import COCO_JOINTS
from tests.harness.batches import coco_entry, undisturbed
from tests.harness.pose_sets import EARS, Opened, person, write_coco
from tests.recipes.test_topdown import scored

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")

EVERYBODY = {"augment": False, "keep_empty": True, "min_keypoints": 1, "min_area": 0}


def opened(folder, source, **options):
    return Opened(folder, source, "openpose", **EVERYBODY | options)


@pytest.fixture(scope="module")
def drawn(figures, tmp_path_factory):
    return opened(tmp_path_factory.mktemp("drawn"), coco_entry(figures)["source"])


def results_of(batch, meta, **arguments):
    people = pose.to_photo(pose.decode(batch, meta), batch["transform"], meta)
    return pose.coco_results(people, batch, meta, **arguments)


def average_precision(folder, batches, meta, scratch):
    results = [each for batch in batches for each in results_of(batch, meta)]
    return scored(COCO(folder / "annotations/person_keypoints.json"), results, scratch)


def annotation(points, number=1, **fields):
    values = [value for point in points for value in ((*point, 2) if point else (0, 0, 0))]
    return person(id=number, keypoints=values, bbox=..., **fields)


def assert_people_come_back(pipeline, annotations, **options):
    results = results_of(pipeline.batch(**options), pipeline.meta)
    found = np.array([each["keypoints"] for each in results]).reshape(len(results), -1, 3)
    assert len(found) == len(annotations)
    for each in annotations:
        expected = np.reshape(each["keypoints"], (-1, 3))[:, :2]
        assert np.abs(found[..., :2] - expected).max(axis=(1, 2)).min() < 0.05


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({}, 0.91),
        pytest.param({"size": 736}, 0.94, marks=pytest.mark.slow),
        pytest.param({"min_keypoints": 5, "min_area": 1024}, 0.81, marks=pytest.mark.slow),
    ],
)
def test_cocoeval_scores_decoded_targets_of_real_photos(data, tmp_path, options, least):
    pipeline = opened(tmp_path, coco_entry(data / "coco")["source"], **options)
    score = average_precision(data / "coco", pipeline.batches(4), pipeline.meta, tmp_path)
    print(f"AP {score:.3f} with {options}")
    assert score >= least


def test_cocoeval_scores_decoded_targets_of_drawn_figures(figures, drawn, tmp_path):
    assert average_precision(figures, drawn.batches(8), drawn.meta, tmp_path) >= 0.95


def test_blurred_weak_and_noisy_maps_still_decode(figures, drawn, tmp_path):
    batch, rng = drawn.batch(), np.random.default_rng(0)
    for key in ("heatmaps", "pafs"):
        maps = 0.8 * batch[key] + rng.normal(0, 0.04, batch[key].shape)
        blurred = [cv2.GaussianBlur(each, (0, 0), 0.6) for each in maps.reshape(-1, 46, 46)]
        batch[key] = np.reshape(blurred, maps.shape)
    assert average_precision(figures, [batch], drawn.meta, tmp_path) >= 0.85


@pytest.mark.parametrize(("stride", "sigma"), [(8, 7), (4, 7), (5, 2)])
def test_peaks_are_found_between_cells_and_at_the_edges(tmp_path, stride, sigma):
    points = [(0.2, 0.3), (159, 119), (79.5, 39.5), (41.3, 82.6), (1, 60.7)]
    people = [annotation([point], number) for number, point in enumerate(points)]
    source = write_coco(tmp_path, people, ["tip"])
    pipeline = opened(tmp_path, source, size=[120, 160], stride=stride, heatmap_sigma=sigma)
    assert_people_come_back(pipeline, people)


def test_fields_and_not_distances_decide_whose_a_joint_is(tmp_path):
    people = [annotation([(20, 20), (140, 100)], 1), annotation([(140, 70), (20, 50)], 2)]
    source = write_coco(tmp_path, people, ["head", "tail"], [[1, 2]])
    assert_people_come_back(opened(tmp_path, source), people)


def test_ends_of_a_limb_without_a_field_stay_apart(tmp_path):
    people = [annotation([(60, 50), None], 1), annotation([None, (68, 50)], 2)]
    source = write_coco(tmp_path, people, ["head", "tail"], [[1, 2]])
    assert_people_come_back(opened(tmp_path, source), people)


@pytest.mark.parametrize(
    ("limbs", "shape"),
    [
        ([], [(0, 0), (20, 5), (5, 30), (25, 40)]),
        ([[1, 2], [3, 4]], [(0, 0), (20, 5), (5, 60), (25, 70)]),
        ([[1, 2], [2, 3], [3, 1], [3, 4], [4, 3]], [(0, 0), (20, 5), (5, 30), (25, 40)]),
        ([[1, 2], [2, 3], [3, 4]], [(0, 0), None, (5, 30), (25, 40)]),
        ([[1, 2], [2, 3], [3, 4]], [(0, 0), (0.4, 0), (0.4, 0), (25, 40)]),
    ],
    ids=["no limbs", "two branches", "loops", "a missing joint", "limbs within a cell"],
)
def test_any_skeleton_is_grouped(tmp_path, limbs, shape):
    people = [annotation([at and (at[0] + x, at[1] + 20) for at in shape], x) for x in (10, 120)]
    source = write_coco(tmp_path, people, list("abcd"), limbs)
    assert_people_come_back(opened(tmp_path, source), people)


@pytest.mark.parametrize("category", [7, "human"])
def test_results_have_the_files_joints_and_ids_after_a_flip(tmp_path, category):
    people = [person(17, image_id="cam-1", category_id=category)]
    source = write_coco(
        tmp_path,
        people,
        images=[{"id": "cam-1", "file_name": "a.png"}],
        categories=[{"id": category, "name": "person", "keypoints": COCO_JOINTS[::-1]}],
    )
    pipeline = opened(tmp_path, source, augment=True, flip_probability=1, max_offset=0)
    batch = pipeline.batch()
    assert np.linalg.det(batch["transform"][0, :, :2]) < 0 and batch["heatmaps"].shape[1] == 19
    assert_people_come_back(pipeline, people)
    (result,) = json.loads(json.dumps(results_of(batch, pipeline.meta)))
    assert (result["image_id"], result["category_id"]) == ("cam-1", category)


def test_several_categories_need_a_choice(tmp_path):
    people = [person(), person(id=2, image_id=2, category_id=2)]
    categories = [{"id": n, "name": f"kind {n}", "keypoints": EARS} for n in (1, 2)]
    pipeline = opened(tmp_path, write_coco(tmp_path, people, categories=categories))
    with pytest.raises(Error, match=r"categories \[1, 2\].*pass category_id"):
        results_of(pipeline.batch(), pipeline.meta)
    results = results_of(pipeline.batch(), pipeline.meta, category_id=0)
    assert [each["category_id"] for each in results] == [0, 0]


def test_rows_that_are_not_valid_give_no_results(drawn):
    *_, last = undisturbed(drawn.pipeline, "p", 5, world_size=2, rank=1)
    assert last["valid"].tolist() == [True, True, False, False, False]
    everything = results_of(last | {"valid": np.ones(5, bool)}, drawn.meta)
    results = results_of(last, drawn.meta)
    assert {each["image_id"] for each in results} == set(last["image_id"][:2].tolist())
    assert results == everything[: len(results)] != everything


@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize("others", [[], [person(id=2, image_id=2, area=9)]])
def test_keep_empty_serves_photos_in_which_nobody_counts(tmp_path, augment, others):
    source = write_coco(tmp_path, [person(), *others])
    options = {"augment": augment, "min_area": 10}
    without = opened(tmp_path, source, keep_empty=False, **options).batch()
    pipeline = opened(tmp_path, source, **options)
    batch = pipeline.batch()
    assert (without["image_id"].tolist(), batch["image_id"].tolist()) == ([1], [1, 2])
    assert batch["valid"].all() and np.array_equal(batch["image"][0], without["image"][0])
    assert not batch["heatmaps"][1, :-1].any() and batch["heatmaps"][1, -1].all()
    assert batch["ignore_mask"][1].all() == (not others)
    assert (batch["image"][1, :, 184, 184] != 127).any()  # the photo, and not padding
    assert [each["image_id"] for each in results_of(batch, pipeline.meta)] == [1]


def test_the_limits_apply_and_the_best_people_come_first(drawn):
    batch, rng = next(drawn.batches(2)), np.random.default_rng(0)
    assert not pose.decode(batch, drawn.meta, min_joint_score=1).any()
    linked, apart = (pose.decode(batch, drawn.meta, min_limb_score=least) for least in (0.2, 1))
    assert linked.any(axis=(2, 3)).sum() < apart.any(axis=(2, 3)).sum()
    noise = {key: rng.normal(0, 0.3, batch[key].shape) for key in ("heatmaps", "pafs")}
    people = pose.decode(noise, drawn.meta, max_people=4)
    assert people.shape == (2, 4, 18, 3) and np.isfinite(people).all()
    sums = people[..., 2].sum(axis=2)
    assert (sums > 0).all() and (np.diff(sums) <= 0).all()


def test_tensors_give_the_same_results(drawn):
    torch, batch = pytest.importorskip("torch"), next(drawn.batches(2))
    tensors = {key: torch.tensor(value) for key, value in batch.items()}
    tensors["pafs"].requires_grad_()
    assert results_of(tensors, drawn.meta) == results_of(batch, drawn.meta) != []


def test_mistakes_are_named(drawn):
    batch, meta = next(drawn.batches(2)), drawn.meta
    people = pose.decode(batch, meta)
    for message, call in {
        r"'pafs' is missing; give \(B, 38, 46, 46\)": lambda: pose.decode(
            {"heatmaps": batch["heatmaps"]}, meta
        ),
        r"give \(B, 19, 46, 46\)": lambda: pose.decode(batch | {"heatmaps": batch["pafs"]}, meta),
        "2 samples and 'pafs' 1": lambda: pose.decode(batch | {"pafs": batch["pafs"][:1]}, meta),
        "'pafs' holds NaN": lambda: pose.decode(batch | {"pafs": batch["pafs"] * np.nan}, meta),
        "max_people is 0": lambda: pose.decode(batch, meta, max_people=0),
        "min_joint_score is -1": lambda: pose.decode(batch, meta, min_joint_score=-1),
        "give the 18": lambda: pose.to_photo(people[:, :, 1:], batch["transform"], meta),
        r"batch, loader\.meta": lambda: pose.coco_results(people, batch),
        r"give \(2, P, K, 3\)": lambda: pose.coco_results(people[:, 0], batch, meta),
    }.items():
        with pytest.raises(Error, match=message):
            call()
