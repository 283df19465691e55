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
import simplejpeg

from batchwell import Loader
from batchwell.wire.encode import encode_batch
from batchwell_service.app.tuning import tune_service_process
from batchwell_service.base.memory_file import memory_file
from batchwell_service.broker.task import Task
from batchwell_service.data.imaging.decode import open_plain_jpeg
from batchwell_service.pipeline import Variant
from batchwell_service.worker.activity import Activity
from batchwell_service.worker.batch import BatchMaker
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


def sample_ms(variant: Variant, photos: list[bytes]) -> tuple[float, ...]:
    """Both decoders, and making and encoding samples, in turns so that drift hits all alike."""
    with memory_file() as file:
        activity = Activity(file.fileno())

    def make(rows: list[int]) -> None:
        task = Task("", "", 0, 0, rows, rows, [True] * len(rows), 0)
        encode_batch(BatchMaker(variant, task, activity, {}).batch())

    make([0])  # compiles the target's kernel
    totals = np.zeros(3)
    for rows in np.array_split(np.arange(len(photos)), max(len(photos) // BATCH_SIZE, 1)):
        files = [photos[row] for row in rows]
        decoding = [len(rows) * cpu_ms(decode, files) for decode in (with_libjpeg, with_our_own)]
        totals += [*decoding, cpu_ms(make, [rows.tolist()])]
    return tuple(totals / len(photos))


def with_libjpeg(data: bytes) -> None:
    simplejpeg.decode_jpeg(data, "BGR")


def with_our_own(data: bytes) -> None:
    picture = open_plain_jpeg(data)
    picture.whole() if picture else with_libjpeg(data)


def process_ms(url: str, worker: psutil.Process, target: str) -> float:
    """All that a worker process does in a steady stream, with the hand-over to the gateway."""
    with Loader(url, "people", BATCH_SIZE, seed=fresh_seed(), options={"target": target}) as loader:
        batches = loader.forever()
        next(batches)
        before = sum(worker.cpu_times()[:2])
        samples = sum(len(batch["index"]) for batch in itertools.islice(batches, len(loader)))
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
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    tune_service_process()  # so that decoding here has the allocator that it has in a worker
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch, Fleet(Path(scratch, "logs")) as fleet:
        folder = coco_folder(Path(scratch))
        file = write_pipelines(scratch, people=coco_entry(folder, type="topdown"))
        pipeline = open_pipeline(file, "people")
        variant = pipeline.default
        paths = [folder / "images" / variant.row_name(row) for row in range(len(variant))]
        photos = [path.read_bytes() for path in paths]
        gateway = fleet.gateway(file, workers=1)
        worker = max(psutil.Process(gateway.pid).children(True), key=lambda p: p.memory_info().rss)
        for target in TARGETS:
            times = [sample_ms(pipeline.variant({"target": target}), photos) for _ in range(rounds)]
            decoding, own, making = map(statistics.median, zip(*times, strict=True))
            whole = process_ms(gateway.grpc, worker, target)
            line = (
                f"{target:6} libjpeg-turbo {decoding:.2f} ms, our decoder {own:.2f} ms; sample "
                f"{making:.2f} ms, {making / decoding:.2f}x and {making / own:.2f}x; "
                f"worker process {whole:.2f} ms, {whole / decoding:.2f}x and {whole / own:.2f}x"
            )
            if importlib.util.find_spec("mmpose"):
                line += f"; mmpose {mmpose_ms(folder, target):.2f} ms"
            print(line, flush=True)


if __name__ == "__main__":
    main()
