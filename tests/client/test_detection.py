import json

import numpy as np
import pytest
from pycocotools import mask as rle

from batchwell import detection
from batchwell.wire.errors import InvalidInput
from tests.harness.batches import coco_entry, real_data
from tests.harness.object_sets import write_objects
from tests.harness.tables import Served


def own_targets(batch):
    """As a perfect model would predict them."""
    keys = [key for key in ("boxes", "labels", "masks", "keypoints") if key in batch]
    return [
        {key: batch[key][at][~crowds] for key in keys} | {"scores": np.ones((~crowds).sum())}
        for at, crowds in enumerate(batch["iscrowd"])
    ]


def average_precisions(it, annotations, kinds, folder):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    meta, results = it.pipeline.meta(it.pipeline.default), []
    for batch in it.batches(16, normalize=False):
        results += detection.coco_results(own_targets(batch), batch, meta)
    detection.write_results(results, folder / "results.json")
    truth, scores = COCO(annotations), []
    truth.dataset.setdefault("info", {})
    for kind in kinds:
        evaluation = COCOeval(truth, truth.loadRes(str(folder / "results.json")), kind)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        scores.append(evaluation.stats[0])
    return scores


def served(folder, transforms=(), **recipe):
    recipe = {"type": "detection", "size": 200, "masks": True, "keypoints": True, **recipe}
    return Served(folder, write_objects(folder), recipe, transforms=list(transforms))


@pytest.mark.parametrize(
    "recipe", [{"augment": False}, {"scale": [0.7, 1], "transforms": [{"type": "rotate90"}]}]
)
def test_a_batchs_own_targets_score_full_marks(tmp_path, recipe):
    it, file = served(tmp_path, **recipe), tmp_path / "instances.json"
    assert min(average_precisions(it, file, ["bbox", "segm"], tmp_path)) > 0.99
    (batch,) = it.batches()
    found = detection.to_photo(own_targets(batch), batch, it.pipeline.meta(it.pipeline.default))
    for row, each in enumerate(found[:-1]):
        points = [[9 + row, 37, 2], [29 + row, 11, 2], [9 + row, 11, 1]]
        assert np.allclose(each["keypoints"][-1], points, atol=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(not real_data(), reason="BATCHWELL_TEST_DATA is not set")
@pytest.mark.parametrize("form", ["polygons", "run lengths"])
def test_cocos_own_targets_score_as_the_docs_say(tmp_path, form):
    from pycocotools.coco import COCO

    entry = coco_entry(real_data() / "coco", type="detection", masks=True, augment=False)
    if form == "run lengths":
        truth = COCO(entry["source"]["annotations"])
        for each in truth.anns.values():
            runs = truth.annToRLE(each)
            each["segmentation"] = runs | {"counts": runs["counts"].decode()}
        (tmp_path / "runs.json").write_text(json.dumps(truth.dataset))
        entry["source"]["annotations"] = str(tmp_path / "runs.json")
    it, file = Served(tmp_path, **entry), entry["source"]["annotations"]
    boxes, masks = average_precisions(it, file, ["bbox", "segm"], tmp_path)
    print(f"With {form}: AP {boxes:.3f} for boxes, {masks:.3f} for masks")
    assert boxes >= 0.99 and masks >= 0.9


def test_a_models_soft_masks_become_the_run_lengths_of_pycocotools(tmp_path):
    it = served(tmp_path, size=[120, 80], augment=False)
    (batch,), meta = it.batches(subset_first=1), it.pipeline.meta(it.pipeline.default)
    masks = np.random.default_rng(0).random((4, 1, 120, 80)).astype(np.float32)
    masks[0], masks[1], masks[2, :, :, 9:60] = 0, 1, 0.2
    found = {"boxes": np.ones((4, 4)), "labels": [1, 2, 3, 3], "scores": [1] * 4, "masks": masks}
    results = detection.coco_results([found], batch, meta, first_label=1)
    assert [each["category_id"] for each in results] == [2, 4, 7, 7]
    for result, mask in zip(results, masks, strict=True):
        expected = rle.encode(np.asfortranarray(mask[0] >= 0.5))["counts"].decode()
        assert result["segmentation"] == {"size": [120, 80], "counts": expected}
    assert not detection.coco_results([found], batch | {"valid": [False]}, meta, 1)
    mosaic = meta | {"options": meta["options"] | {"augment": True, "mosaic": 0.5}}
    for predictions, of_loader, message in [
        ([found], meta, "the label 3, but there are 3 classes"),
        ([found] * 2, meta, "a list of 1 dicts"),
        ([found | {"scores": [1]}], meta, "as many 'scores'"),
        ([found | {"masks": masks[..., :28]}], meta, r"give \(4, 120, 80\)"),
        ([found], mosaic, "four photos"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            detection.coco_results(predictions, batch, of_loader)
