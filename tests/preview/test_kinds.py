"""The source and the transform that docs/architecture.md shows, from the files to the preview."""

import re

import numpy as np
import pytest

from batchwell.wire.errors import InvalidInput
from batchwell_service.preview.panels import pictures
from tests.harness.batches import open_pipeline, undisturbed
from tests.harness.processes import ROOT

TURNED_SIZES = '    index_columns = {"size": [(48, 32)] * 24}\n'


@pytest.fixture
def file(project):
    page = (ROOT / "docs/architecture.md").read_text()
    for code in re.findall(r"(?s)```python\n(# \w+\.py\n.*?)```", page):
        project.write(code.split()[1], code)
    project.write("pipelines.yaml", re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    (project.folder / "scenes").mkdir()
    for number in range(24):
        mask = np.zeros((32, 48), np.uint8)
        mask[8:20, 18:27] = 1
        bgr, boxes = np.dstack([60 * mask, 0 * mask, 0 * mask + 250]), [[18, 8, 27, 20]]
        scene = project.folder / f"scenes/{number}.npz"
        np.savez(scene, bgr=bgr, mask=mask, boxes=boxes * (number % 3))
    return project.folder / "pipelines.yaml"


def test_masks_and_boxes_follow_the_crop_and_are_drawn(file):
    (batch,) = undisturbed(file, "scenes", 24, normalize=False)
    assert np.array_equal(batch["mask"] * 60, batch["image"][:, 2])
    assert set(batch["image"][:, 0, 0, 0]) == {250, 5}  # some are solarised
    assert {len(each) for each in batch["boxes"]} == {0, 1, 2}
    places = set()
    for mask, boxes in zip(batch["mask"], batch["boxes"], strict=True):
        for left, top, right, bottom in boxes.round().astype(int):
            assert mask[top:bottom, left:right].sum() == mask.sum() == 12 * 9
            places.add(left)
    assert len(places) > 5

    pipeline = open_pipeline(file, "scenes")
    number = next(at for at, boxes in enumerate(batch["boxes"]) if len(boxes))
    panels = pictures(batch, pipeline.meta(pipeline.default))[number]
    assert list(panels) == [f"32x32 {batch['path'][number]}", "boxes", "mask"]
    left, top = batch["boxes"][number][0, :2].round().astype(int)
    assert panels["boxes"][top, left].tolist() == [0, 255, 0]
    assert (panels["mask"][top, left] != panels["mask"][0, 0]).any()


def test_without_a_size_masks_arrive_as_the_pictures_do(file):
    options = {"size": None, "crop": "center"}
    batch = next(undisturbed(file, "scenes", 2, normalize=False, options=options))
    assert type(batch["mask"]) is type(batch["image"]) and batch["mask"][0].shape == (32, 48)


@pytest.mark.parametrize(
    ("old", "new", "recipe", "message"),
    [
        (', "mask": bw.kinds.Mask()', "", "image", "'mask' of .*would not follow.*field_kinds"),
        ("kinds.Mask()", "kinds.Mask", "image", r"for 'mask'; write it like Mask\(\)"),
        ("", "", "buckets", "has no 'size' in its index_columns"),
        ("    def __len__", TURNED_SIZES + "    def __len__", "buckets", r"had \(48, 32\)"),
    ],
)
def test_a_slip_in_the_source_is_refused(project, file, old, new, recipe, message):
    project.write("scenes.py", (project.folder / "scenes.py").read_text().replace(old, new))
    if recipe == "buckets":
        file.write_text(re.sub("type: image, size: 32", "type: buckets", file.read_text()))
    with pytest.raises(InvalidInput, match=message):
        next(undisturbed(file, "scenes", 2))
