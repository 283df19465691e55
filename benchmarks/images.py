"""Image samples per second through Redis and gRPC, beside another loader, on the same cores."""

import argparse
import statistics
import tempfile
from pathlib import Path

from batchwell import Loader
from batchwell_service.tuning import usable_cores
from benchmarks.measure import BATCH_SIZE, coco_folder, fresh_seed, measure, peer_rate
from tests.harness.processes import Fleet
from tests.harness.toy import write_pipelines

REPEATS = 200  # as the other loaders repeat the folder
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
WORKLOADS = {
    "bucket": ("original", {"type": "buckets", "density": [384 * 384], "crop": "random"}),
    "photos": ("tfservice", {"type": "image", "size": 256, **IMAGENET}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    (peer, recipe), ours, theirs = WORKLOADS[arguments.workload], [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = {"path": str(coco_folder(Path(scratch)) / "images"), "repeats": REPEATS}
        source = {"type": "folder", "path": [folder]}
        file = write_pipelines(scratch, images={"source": source, "recipe": recipe})
        for _ in range(arguments.rounds):
            if other := peer_rate(peer, arguments.workload, arguments.seconds):
                theirs.append(other)
                print(f"{peer:9} {other:6.1f} samples/s")
            with Fleet(file.parent / "logs") as fleet:
                redis = fleet.redis()
                worker = fleet.worker(file, redis.url, usable_cores())
                gateway = fleet.gateway(file, redis.url)
                parts = {"workers": worker.pid, "redis": redis.pid, "gateway": gateway.pid}
                with Loader(gateway.grpc, "images", BATCH_SIZE, seed=fresh_seed()) as loader:
                    rate = measure(loader.forever(), arguments.seconds, parts)
            ours.append(rate.samples_per_second)
            cpu = ", ".join(f"{name} {ms:.2f}" for name, ms in rate.cpu_ms_per_sample.items())
            print(f"batchwell {ours[-1]:6.1f} samples/s; CPU ms: {cpu}")
    if theirs:
        print(f"ratio of medians: {statistics.median(ours) / statistics.median(theirs):.2f}x")


if __name__ == "__main__":
    main()
