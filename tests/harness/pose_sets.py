"""Writes small pose sets, and opens them."""

import json
import shutil

import cv2
import numpy as np

from batchwell_service.data.poses.joint_names import COCO_JOINTS
from tests.harness.batches import open_pipeline, undisturbed
from tests.harness.toy import write_pipelines

COCO_FLIP = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]
EARS = ["nose", "left_ear", "right_ear"]


def write_photo(path, height=120, width=160):
    path.parent.mkdir(parents=True, exist_ok=True)
    y, x = np.mgrid[:height, :width]
    cv2.imwrite(str(path), np.dstack([x, y, x + y]).astype(np.uint8))


def person(joints=3, **fields):
    """An annotation of photo 1 whose joints all lie at different places."""
    points = [[30 + 37 * at % 90, 20 + 23 * at % 71, 2] for at in range(joints)]
    values = [value for point in points for value in point]
    whole = {"bbox": [25, 15, 100, 80], "area": 4000, "iscrowd": 0, "keypoints": values}
    merged = {"id": 1, "image_id": 1, "category_id": 1, **whole, **fields}
    return {key: value for key, value in merged.items() if value is not ...}


def write_coco(folder, annotations=None, joints=EARS, skeleton=(), **content):
    """Two photos, a.png and b.png, and their file. Returns the source's entry."""
    images = [
        {"id": number, "file_name": name, "height": 120, "width": 160}
        for number, name in enumerate(["a.png", "b.png"], 1)
    ]
    for image in images:
        write_photo(folder / "images" / image["file_name"])
    category = {"id": 1, "name": "thing", "keypoints": joints, "skeleton": skeleton}
    annotations = [person(len(joints))] if annotations is None else annotations
    whole = {"images": images, "annotations": annotations, "categories": [category], **content}
    (folder / "labels.json").write_text(json.dumps(whole, indent=1))
    return {"type": "coco", "annotations": "labels.json", "images": "images"}


def write_yolo_copy(coco_folder, folder):
    """A set of COCO's 17 joints again, in Ultralytics' layout, without its crowds."""
    coco = json.loads((coco_folder / "annotations/person_keypoints.json").read_text())
    shutil.copytree(coco_folder / "images", folder / "images/train")
    (folder / "labels/train").mkdir(parents=True)
    for image in coco["images"]:
        size, lines = np.array([image["width"], image["height"]]), []
        for each in coco["annotations"]:
            if each["image_id"] == image["id"] and not each["iscrowd"]:
                corner, sides = np.reshape(each["bbox"], (2, 2)) / size
                points = np.reshape(each["keypoints"], (-1, 3)) / [*size, 1]
                values = [*(corner + sides / 2), *sides, *points.ravel()]
                lines.append("0 " + " ".join(f"{value:.7f}" for value in values) + "\n")
        (folder / "labels/train" / image["file_name"]).with_suffix(".txt").write_text(
            "".join(lines)
        )
    (folder / "data.yaml").write_text(
        f"train: images/train\nkpt_shape: [17, 3]\nflip_idx: {COCO_FLIP}\nnames: [person]\n"
        f"kpt_names: {{0: {COCO_JOINTS}}}\n"
    )


class Opened:
    """A pipeline, made in this process."""

    def __init__(self, folder, source, type="topdown", **recipe):
        self.file = write_pipelines(
            folder, p={"source": source, "recipe": {"type": type, **recipe}}
        )
        self.pipeline = open_pipeline(self.file, "p")
        self.source, self.meta = self.pipeline.source, self.pipeline.meta(self.pipeline.default)
        self.skeleton, self.left_out = self.meta.get("skeleton"), self.meta["left_out"]
        self.notices = "\n".join(self.pipeline.notices())

    def batches(self, size=1000, epochs=1, **options):
        return undisturbed(self.file, "p", size, epochs, False, False, options=options)

    def batch(self, **options):
        """Every row, in order, with uint8 images."""
        return next(self.batches(**options))
