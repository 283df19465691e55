"""A worker's CPU for a top-down sample, encoded for the wire, beside decoding its photo.

If mmpose can be imported, its own training pipeline is timed on the same people.
"""

import argparse
import importlib.util
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil

from batchwell import Loader
from batchwell_service.tuning import tune_service_process
from benchmarks.measure import BATCH_SIZE, coco_folder, fresh_seed
from tests.harness.batches import coco_entry, open_pipeline
from tests.harness.processes import Fleet
from tests.harness.toy import write_pipelines

TARGETS: dict[str, dict[str, Any]] = {
    "msra": {"type": "MSRAHeatmap", "heatmap_size": (48, 64), "sigma": 2},
    "udp": {"type": "UDPHeatmap", "heatmap_size": (48, 64), "sigma": 2},
    "simcc": {"type": "SimCCLabel", "sigma": 6.0},
}


def cpu_ms(work: Callable[[Any], object], jobs: list[Any]) -> float:
    started = time.process_time()
    for job in jobs:
        work(job)
    return 1000 * (time.process_time() - started) / len(jobs)


def epoch_ms(url: str, worker: psutil.Process, target: str) -> float:
    """All that the worker process does for one epoch, by the kernel's count."""
    with Loader(url, "people", BATCH_SIZE, seed=fresh_seed(), options={"target": target}) as loader:
        before = sum(worker.cpu_times()[:2])
        samples = sum(len(batch["index"]) for batch in loader)
        return float(1000 * (sum(worker.cpu_times()[:2]) - before) / samples)


def mmpose_ms(folder: Path, target: str) -> float:
    from mmengine.registry import init_default_scope
    from mmpose.datasets import CocoDataset

    init_default_scope("mmpose")
    steps = (
        "LoadImage",
        "GetBBoxCenterScale",
        "RandomFlip",
        "RandomHalfBody",
        "RandomBBoxTransform",
    )
    people = CocoDataset(
        ann_file=str(folder / "annotations/person_keypoints.json"),
        data_prefix={"img": str(folder / "images")},
        pipeline=[
            *({"type": step} for step in steps),
            {"type": "TopdownAffine", "input_size": (192, 256), "use_udp": target == "udp"},
            {"type": "GenerateTarget", "encoder": {"input_size": (192, 256), **TARGETS[target]}},
            {"type": "PackPoseInputs"},
        ],
    )
    people[0]
    return cpu_ms(people.__getitem__, list(range(len(people))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    tune_service_process()  # so that decoding here has the allocator that it has in a worker
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch, Fleet(Path(scratch, "logs")) as fleet:
        folder = coco_folder(Path(scratch))
        file = write_pipelines(scratch, people=coco_entry(folder, type="topdown"))
        variant = open_pipeline(file, "people").default
        paths = [folder / "images" / variant.row_name(row) for row in range(len(variant))]
        photos = [np.fromfile(path, np.uint8) for path in paths]
        gateway = fleet.gateway(file, workers=1)
        worker = max(psutil.Process(gateway.pid).children(True), key=lambda p: p.memory_info().rss)

        def decode_ms() -> float:
            return cpu_ms(lambda data: cv2.imdecode(data, cv2.IMREAD_COLOR), photos)

        for target in TARGETS:
            epoch_ms(gateway.grpc, worker, target)  # compiles the target's kernel
            decodes, ours = [decode_ms()], []
            for _ in range(rounds):
                ours.append(epoch_ms(gateway.grpc, worker, target))
                decodes.append(decode_ms())
            around = map(statistics.mean, itertools.pairwise(decodes))
            ratios = [ms / decode for ms, decode in zip(ours, around, strict=True)]
            line = (
                f"{target:6} decode {statistics.median(decodes):.2f} ms, worker "
                f"{statistics.median(ours):.2f} ms: {statistics.median(ratios):.2f}x "
                f"({min(ratios):.2f} to {max(ratios):.2f})"
            )
            if importlib.util.find_spec("mmpose"):
                line += f"; mmpose {mmpose_ms(folder, target):.2f} ms"
            print(line, flush=True)


if __name__ == "__main__":
    main()
