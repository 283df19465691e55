"""Writes small sets whose objects are plain shapes, each in its class's colour."""

import json

import cv2
import numpy as np
from pycocotools import mask as rle

CATEGORIES = {7: "red", 2: "green", 4: "blue"}  # not in the order of their ids
CLASSES = ["green", "blue", "red"]
COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
JOINTS = ["nose", "left_ear", "right_ear"]


def shade_of(photo):
    """The grey of a photo's background, which tells it from all others."""
    return 4 + 4 * photo


def write_objects(folder, photos=6, categories=CATEGORIES, name="instances.json", first=0):
    """Each photo but the last has a polygon and a run-length mask. The first has a crowd too.

    Returns the source's entry.
    """
    (folder / "images").mkdir(parents=True, exist_ok=True)
    images, annotations, ids = [], [], list(categories)
    for at in range(first, first + photos):
        height, width = (96, 128) if at % 2 else (120, 80)
        pixels = np.full((height, width, 3), shade_of(at), np.uint8)
        boxes = [(4 + at, 6, 30, 36), (44, 50 + at, 32, 24), (6, 60, 20, 20)]
        for number, box in enumerate(boxes[: 0 if at == first + photos - 1 else 2 + (at == first)]):
            category, (x, y, w, h) = ids[(at + number) % len(ids)], box
            polygon = [x, y, x + w, y, x + w, y + h // 2, x + w // 2, y + h // 2]
            polygon += [x + w // 2, y + h, x, y + h]
            (runs,) = rle.frPyObjects([polygon], height, width)
            for down, across in ((h // 2, w), (h, w // 2)):
                pixels[y : y + down, x : x + across] = COLORS[categories[category]]
            runs["counts"] = runs["counts"].decode()
            annotations.append(
                {
                    "id": 100 * at + number + 1,
                    "image_id": 10 + at,
                    "category_id": category,
                    "bbox": box,
                    "area": 0.75 * w * h,
                    "iscrowd": int(number == 2),
                    "segmentation": runs if number else [polygon],
                    "keypoints": [x + 5, y + h - 5, 2, x + w - 5, y + 5, 2, x + 5, y + 5, 1],
                    "num_keypoints": 3,
                }
            )
        cv2.imwrite(str(folder / f"images/{at}.png"), pixels[..., ::-1])
        images.append({"id": 10 + at, "file_name": f"{at}.png", "height": height, "width": width})
    listed = [{"id": key, "name": it, "keypoints": JOINTS} for key, it in categories.items()]
    content = {"info": {}, "images": images, "annotations": annotations[::-1], "categories": listed}
    (folder / name).write_text(json.dumps(content))
    return {"type": "coco", "annotations": name, "images": "images"}


def edit_json(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))
