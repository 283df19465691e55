import json
import re
import subprocess
import sys

import pytest

from tests.harness.object_sets import write_objects
from tests.harness.processes import ROOT, environment

RUN = """
import runpy, sys
from tests.harness.vision import supply_detection_operators
supply_detection_operators()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
SMALL = {
    "weights_backbone": None,  # which would be downloaded
    "box_batch_size_per_image": 16,
    "rpn_post_nms_top_n_train": 30,
    "rpn_post_nms_top_n_test": 10,
    "rpn_score_thresh": 0,
}


@pytest.mark.slow
def test_the_example_trains_and_writes_results_that_pycocotools_reads(tmp_path):
    from pycocotools.coco import COCO

    (tmp_path / "annotations").mkdir()
    for split in ("train2017", "val2017"):
        write_objects(tmp_path, 8, name=f"annotations/instances_{split}.json")
        (tmp_path / "images").rename(tmp_path / split)
    arguments = ["examples/train_faster_rcnn.py", "examples/detection.yaml", "--size=128"]
    arguments += ["--model=fasterrcnn_mobilenet_v3_large_fpn", f"--model-args={json.dumps(SMALL)}"]
    arguments += ["--epochs=12", "--batch-size=4", f"--results={tmp_path}/results.json"]
    run = subprocess.run(
        [sys.executable, "-c", RUN, *arguments],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=environment(DATA=str(tmp_path), OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1"),
    )
    assert run.returncode == 0, run.stderr
    losses = list(map(float, re.findall(r"loss (\S+)", run.stdout)))
    assert sum(losses[-3:]) < 0.9 * sum(losses[:3])
    truth = COCO(tmp_path / "annotations/instances_val2017.json")
    found = truth.loadRes(str(tmp_path / "results.json")).anns.values()
    assert found and {each["category_id"] for each in found} <= set(truth.cats)
    for each in found:
        (x, y, width, height), photo = each["bbox"], truth.imgs[each["image_id"]]
        assert (
            min(x, y) >= 0 and x + width < photo["width"] + 1 and y + height < photo["height"] + 1
        )
