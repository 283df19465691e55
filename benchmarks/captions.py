"""Caption samples per second with (36, 2048) features: the original, local mode and remote."""

import argparse
import contextlib
import itertools
import json
import os
import runpy
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchwell import Loader
from batchwell_service.base.machine import usable_cores
from benchmarks.measure import Rate, fresh_seed, measure
from tests.harness.batches import open_pipeline, real_data
from tests.harness.captions import precomp_entry, some_captions, write_precomp
from tests.harness.processes import Fleet
from tests.harness.toy import write_pipelines

BATCH_SIZE = 128  # SCAN's
_IMAGES, _CAPTIONS = 5000, 25_000  # 1.5 GB of features, which stay in the page cache


def write_data(folder: Path) -> Path:
    features = np.random.default_rng(0).random((_IMAGES, 36, 2048), np.float32)
    write_precomp(folder, some_captions(_CAPTIONS), features)
    if data := real_data():
        shutil.copyfile(data / "captions/coco_precomp/testall_caps.txt", folder / "train_caps.txt")
        shutil.copyfile(data / "captions/vocab/coco_precomp_vocab.json", folder / "vocab.json")
    return write_pipelines(folder, captions=precomp_entry())


def original_batches(folder: Path, workers: int) -> Iterator[Any] | None:
    """The original's dataset and collation, if they lie beside the real data."""
    script = (data := real_data()) and data.parent / "reference/reference.py"
    if not script or not script.exists():
        return None
    from torch.utils.data import DataLoader

    module = runpy.run_path(str(script))["precomp_captions"]()
    ids = json.loads((folder / "vocab.json").read_text())["word2idx"]
    with contextlib.redirect_stdout(None):
        dataset = module.PrecompDataset(str(folder), "train", lambda word: ids.get(word, 3))
    loader = DataLoader(
        dataset,
        BATCH_SIZE,
        shuffle=True,
        collate_fn=module.collate_fn,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    return ({"index": batch[3]} for _ in itertools.count() for batch in loader)


def batchwell_rate(target: Any, dtype: str, seconds: float) -> Rate:
    settings = {"seed": fresh_seed(), "options": {"dtype": dtype}}
    with Loader(target, "captions", BATCH_SIZE, **settings) as loader:
        return measure(loader.forever(), seconds, {})


def one_round(file: Path, seconds: float, remotes: dict[str, Any]) -> Iterator[tuple[str, Rate]]:
    for workers in (0, usable_cores()):
        if batches := original_batches(file.parent, workers):
            yield f"original, {workers} workers", measure(batches, seconds, {})
            del batches
    for (name, target), dtype in itertools.product(
        {"local": file, **remotes}.items(), ("float32", "float16")
    ):
        yield f"{name}, {dtype}", batchwell_rate(target, dtype, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    results: dict[str, list[Rate]] = {}
    with tempfile.TemporaryDirectory() as scratch, Fleet(Path(scratch, "logs")) as fleet:
        os.environ["BATCHWELL_CACHE_DIR"] = f"{scratch}/cache"
        file = write_data(Path(scratch))
        grouped = open_pipeline(file, "captions").variant({"length_groups": 8})
        print(*grouped.report(BATCH_SIZE, 1), sep="\n")
        redis = fleet.redis()
        fleet.worker(file, redis.url, usable_cores())
        remotes = {
            "gRPC": fleet.gateway(file, workers=usable_cores()).grpc,
            "Redis and gRPC": fleet.gateway(file, redis.url).grpc,
        }
        for _ in range(arguments.rounds):
            for name, rate in one_round(file, arguments.seconds, remotes):
                results.setdefault(name, []).append(rate)
    speeds = {name: [rate.samples_per_second for rate in rates] for name, rates in results.items()}
    medians = {name: statistics.median(each) for name, each in speeds.items()}
    best = max((speed for name, speed in medians.items() if "original" in name), default=None)
    for name, rates in results.items():
        cpu = statistics.median(rate.cpu_ms_per_sample["trainer"] for rate in rates)
        print(
            f"{name:24} {medians[name]:6.0f} samples/s ({min(speeds[name]):.0f} to "
            f"{max(speeds[name]):.0f}){f', {medians[name] / best:.2f}x' if best else ''}; "
            f"{cpu:.3f} CPU ms a sample in the trainer's process"
        )


if __name__ == "__main__":
    main()
