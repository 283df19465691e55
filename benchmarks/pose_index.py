"""Indexes a generated file the size of COCO train2017, beside pycocotools loading it.

Each time is taken in a new process, after its imports, with the files in the page cache.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import psutil

from batchwell import Loader
from batchwell_service.data.poses.joint_names import COCO_JOINTS
from tests.harness.batches import coco_entry
from tests.harness.processes import Fleet, environment
from tests.harness.toy import write_pipelines

PHOTOS, ANNOTATIONS = 118_287, 262_465
INSTANCES, CLASSES = 860_001, 80
_FILE = "annotations/person_keypoints.json"
_TIMED = """
import resource, sys, time
{imports}
started, cpu = time.perf_counter(), time.process_time()
kept = {work}
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
print(time.perf_counter() - started, time.process_time() - cpu, peak)
sys.stdout.flush(), __import__("os")._exit(0)
"""
_OURS = _TIMED.format(
    imports="import batchwell_service.recipes.topdown.recipe\n"
    "import batchwell_service.recipes.detection.recipe\n"
    "import batchwell_service.sources.coco.source\n"
    "from tests.harness.batches import open_pipeline",
    work="open_pipeline(sys.argv[1], 'it')",
)
_THEIRS = _TIMED.format(imports="from pycocotools.coco import COCO", work="COCO(sys.argv[1])")


def _annotation(rng: random.Random) -> str:
    """Without its ids and braces. As in COCO, 57% have keypoints."""
    labelled = [rng.random() < 0.65 for _ in COCO_JOINTS] if rng.random() < 0.57 else [False] * 17
    points = [
        [rng.randrange(640), rng.randrange(480), 2] if is_set else [0] * 3 for is_set in labelled
    ]
    fields = {
        "segmentation": [[round(rng.uniform(0, 480), 2) for _ in range(2 * rng.randint(8, 72))]],
        "num_keypoints": sum(labelled),
        "area": round(rng.uniform(100, 40_000), 5),
        "iscrowd": 0,
        "keypoints": [value for point in points for value in point],
        "bbox": [round(rng.uniform(20, 240), 2) for _ in range(4)],
        "category_id": 1,
    }
    return json.dumps(fields, separators=(",", ":"))[1:-1]


def _instance(rng: random.Random) -> str:
    fields = {
        "segmentation": [[round(rng.uniform(0, 480), 2) for _ in range(2 * rng.randint(4, 50))]],
        "area": rng.uniform(100, 40_000),
        "iscrowd": 0,
        "bbox": [round(rng.uniform(20, 240), 2) for _ in range(4)],
        "category_id": rng.randrange(CLASSES),
    }
    return json.dumps(fields, separators=(",", ":"))[1:-1]


def generate(folder: Path, scale: float, instances: bool) -> None:
    """Past COCO's own count, photos are hard links to the earlier ones."""
    photos, rng = round(PHOTOS * scale), random.Random(0)
    for name in ("images", "annotations"):
        (folder / name).mkdir(parents=True)
    jpeg = cv2.imencode(".jpg", np.zeros((480, 640), np.uint8))[1].tobytes()
    bodies = [(_instance if instances else _annotation)(rng) for _ in range(5000)]
    with (folder / _FILE).open("w") as file:
        file.write('{"images":[')
        for number in range(photos):
            name = f"{number:012d}.jpg"
            if number < PHOTOS:
                (folder / "images" / name).write_bytes(jpeg)
            else:
                os.link(f"{folder}/images/{number % PHOTOS:012d}.jpg", f"{folder}/images/{name}")
            file.write(
                f'{"," * bool(number)}{{"license":3,"file_name":"{name}","height":480,"width":640,'
                f'"coco_url":"http://images.example.org/train2017/{name}","id":{number},'
                f'"flickr_url":"http://photos.example.org/3153/2970773875_{name}",'
                '"date_captured":"2013-11-14 11:18:45"}'
            )
        file.write('],"annotations":[')
        for number in range(round((INSTANCES if instances else ANNOTATIONS) * scale)):
            ids = f'"image_id":{rng.randrange(photos)},"id":{number + 1}'
            file.write(f"{',' * bool(number)}{{{rng.choice(bodies)},{ids}}}")
        categories = [{"id": 1, "name": "person", "keypoints": COCO_JOINTS}]
        if instances:
            categories = [{"id": number, "name": f"class {number}"} for number in range(CLASSES)]
        file.write(f'],"categories":{json.dumps(categories)}}}')
    recipe = {"type": "detection", "size": 64} if instances else {"type": "topdown"}
    write_pipelines(folder, it=coco_entry(".", **recipe))


def timed(title: str, script: str, path: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-c", script, str(path)]
    output = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    seconds, cpu, peak = map(float, output.stdout.splitlines()[-1].split())
    whole = time.perf_counter() - started
    print(
        f"{title:13} {seconds:6.2f} s ({cpu:.2f} s of CPU; {whole:.2f} s with imports), "
        f"peak {peak:.0f} MB",
        flush=True,
    )
    return seconds


def worker_megabytes(file: Path, logs: Path) -> float:
    """The most memory that a worker process has to itself, after it has made batches."""
    with Fleet(logs) as fleet:
        gateway = fleet.gateway(file, workers=2)
        with Loader(gateway.grpc, "it", 32) as loader:
            for _ in zip(range(12), loader, strict=False):
                pass
        memories = [child.memory_info() for child in psutil.Process(gateway.pid).children(True)]
        return float(max(memory.rss - memory.shared for memory in memories)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="times the size of train2017")
    parser.add_argument("--instances", action="store_true", help="objects, not people's keypoints")
    parser.add_argument("--folder", type=Path, help="keeps the generated set, or has it already")
    parser.add_argument("--rounds", type=int, default=3, help="0 only generates the set")
    parser.add_argument("--without-pycocotools", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folder, cache = arguments.folder or scratch / "set", scratch / "cache"
        os.environ["BATCHWELL_CACHE_DIR"] = str(cache)
        if not (file := folder / "pipelines.yaml").exists():
            generate(folder, arguments.scale, arguments.instances)
        print(f"the file has {(folder / _FILE).stat().st_size / 1e6:.0f} MB")
        for _ in range(arguments.rounds):
            shutil.rmtree(cache, ignore_errors=True)
            first = timed("first index", _OURS, file)
            timed("second start", _OURS, file)
            if not arguments.without_pycocotools:
                print(f"ratio {first / timed('pycocotools', _THEIRS, folder / _FILE):.2f}")
        if arguments.rounds:
            shared = sum(path.stat().st_size for path in cache.rglob("*.index")) / 1e6
            generate(scratch / "small", 0.004, arguments.instances)
            large = worker_megabytes(file, scratch / "logs")
            small = worker_megabytes(scratch / "small/pipelines.yaml", scratch / "small-logs")
            print(f"the index has {shared:.0f} MB, mapped and shared")
            print(f"a worker: {large:.1f} MB, or {large - small:+.1f} MB beside a tiny set's")


if __name__ == "__main__":
    main()
