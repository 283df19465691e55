"""The workloads on which loaders are compared, and Batchwell's rate on them."""

import json
import os
from pathlib import Path
from typing import Any

import psutil

from batchwell import Loader
from batchwell_service.base.machine import usable_cores
from benchmarks.measure import BATCH_SIZE, Rate, fresh_seed, measure
from tests.harness.batches import coco_entry
from tests.harness.processes import Fleet
from tests.harness.toy import write_pipelines

_REPEATS = 200  # as the other loaders repeat the folder
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_RANDOM_CROPS = {"type": "image", "crop": "random_resized", "hflip": True, **_IMAGENET}


def _view(count: int, size: int, area: list[float], blur: float, solarize: float = 0) -> Any:
    jitter = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1}
    transforms = [
        {"type": "color_jitter", "p": 0.8, **jitter},
        {"type": "grayscale", "p": 0.2},
        {"type": "gaussian_blur", "p": blur, "sigma": [0.1, 2], "kernel_size": 9},
        {"type": "solarize", "p": solarize},
    ]
    return {"count": count, "size": size, "crop_area": area, "transforms": transforms}


_DINO = [
    _view(1, 224, [0.4, 1], 1),
    _view(1, 224, [0.4, 1], 0.1, 0.2),
    _view(8, 96, [0.05, 0.4], 0.5),
]
_RECIPES = {
    "bucket": {"type": "buckets", "density": [384 * 384], "crop": "random"},
    "photos": {"type": "image", "size": 256, **_IMAGENET},
    "imagenet": _RANDOM_CROPS | {"size": 224},
    "heavy": _RANDOM_CROPS | {"size": 224, "interpolation": "bicubic"},
    "views": _RANDOM_CROPS | {"interpolation": "bicubic", "views": _DINO},
}
_HEAVY = [
    {"type": "rand_augment", "ops": 2, "magnitude": 9, "magnitude_std": 0.5},
    {"type": "random_erasing", "p": 0.25, "value": "random"},
    {"type": "mixup_cutmix", "mixup_alpha": 0.8, "cutmix_alpha": 1.0, "classes": 1000},
]


def _boxes_entry(scratch: Path, coco: Path) -> dict[str, Any]:
    """Only the photos with an object, as the other loader takes them."""
    content = json.loads((coco / "annotations/person_keypoints.json").read_text())
    annotated = {each["image_id"] for each in content["annotations"]}
    content["images"] = [each for each in content["images"] if each["id"] in annotated]
    (file := scratch / "boxes.json").write_text(json.dumps(content))
    return {
        "source": {"type": "coco", "annotations": str(file), "images": str(coco / "images")},
        "recipe": {"type": "detection", "size": 640, "scale": [0.1, 2], **_IMAGENET},
        "epoch_size": _REPEATS * len(content["images"]),
    }


def write_workload(scratch: Path, coco: Path, workload: str, cache: str | None = None) -> Path:
    """A pipelines file whose one pipeline has the workload's name."""
    source = {"type": "folder", "path": [{"path": str(coco / "images"), "repeats": _REPEATS}]}
    entry = coco_entry(coco) if workload == "pose" else {"source": source}
    if workload == "boxes":
        entry = _boxes_entry(scratch, coco)
    entry.setdefault("recipe", _RECIPES.get(workload))
    entry["transforms"] = _HEAVY if workload == "heavy" else []
    return write_pipelines(scratch, **{workload: entry | ({"cache": cache} if cache else {})})


def through_redis(file: Path, workload: str, seconds: float, **arguments: Any) -> Rate:
    with Fleet(file.parent / "logs") as fleet:
        redis = fleet.redis()
        worker = fleet.worker(file, redis.url, usable_cores(), wait=False)
        gateway = fleet.gateway(file, redis.url)
        parts = {"workers": worker.ready().pid, "Redis": redis.pid, "gateway": gateway.pid}
        with Loader(gateway.grpc, workload, BATCH_SIZE, seed=fresh_seed(), **arguments) as loader:
            return measure(loader.forever(), seconds, parts)


def from_own_workers(file: Path, workload: str, seconds: float) -> Rate:
    with Fleet(file.parent / "logs") as fleet:
        redis = fleet.redis()
        gateway = fleet.gateway(file, redis.url, usable_cores())
        workers = [child.pid for child in gateway.children()]
        parts = {"workers": workers, "Redis": redis.pid, "gateway": gateway.pid}
        with Loader(gateway.grpc, workload, BATCH_SIZE, seed=fresh_seed()) as loader:
            rate = measure(loader.forever(), seconds, parts)
    rate.cpu_ms_per_sample["gateway"] -= rate.cpu_ms_per_sample["workers"]  # its children
    return rate


def in_local_mode(file: Path, workload: str, seconds: float) -> Rate:
    with Loader(file, workload, BATCH_SIZE, seed=fresh_seed()) as loader:
        batches = loader.forever()
        next(batches)
        workers = [child.pid for child in psutil.Process(os.getpid()).children()]
        return measure(batches, seconds, {"workers": workers})
