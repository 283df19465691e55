"""The three workloads on which loaders are compared, and Batchwell's rate on them."""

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
_RECIPES = {
    "bucket": {"type": "buckets", "density": [384 * 384], "crop": "random"},
    "photos": {"type": "image", "size": 256, **_IMAGENET},
}


def write_workload(scratch: Path, coco: Path, workload: str, cache: str | None = None) -> Path:
    """A pipelines file whose one pipeline has the workload's name."""
    source = {"type": "folder", "path": [{"path": str(coco / "images"), "repeats": _REPEATS}]}
    entry = coco_entry(coco) if workload == "pose" else {"source": source}
    entry.setdefault("recipe", _RECIPES.get(workload))
    return write_pipelines(scratch, **{workload: entry | ({"cache": cache} if cache else {})})


def through_redis(file: Path, workload: str, seconds: float, **arguments: Any) -> Rate:
    with Fleet(file.parent / "logs") as fleet:
        redis = fleet.redis()
        worker = fleet.worker(file, redis.url, usable_cores(), wait=False)
        gateway = fleet.gateway(file, redis.url)
        parts = {"workers": worker.ready().pid, "Redis": redis.pid, "gateway": gateway.pid}
        with Loader(gateway.grpc, workload, BATCH_SIZE, seed=fresh_seed(), **arguments) as loader:
            return measure(loader.forever(), seconds, parts)


def in_local_mode(file: Path, workload: str, seconds: float) -> Rate:
    with Loader(file, workload, BATCH_SIZE, seed=fresh_seed()) as loader:
        batches = loader.forever()
        next(batches)
        workers = [child.pid for child in psutil.Process(os.getpid()).children()]
        return measure(batches, seconds, {"workers": workers})
