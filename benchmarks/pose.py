"""Pose samples per second through Redis and gRPC, beside the original loader, on the same cores."""

import argparse
import statistics
import tempfile
from pathlib import Path

from batchwell import Loader
from batchwell_service.tuning import usable_cores
from benchmarks.measure import BATCH_SIZE, Rate, coco_folder, fresh_seed, measure, peer_rate
from tests.harness.batches import coco_entry
from tests.harness.processes import Fleet
from tests.harness.toy import write_pipelines


def through_redis(file: Path, seconds: float) -> tuple[Rate, float]:
    """The rate, and the bytes of a sample on the wire."""
    with Fleet(file.parent / "logs") as fleet:
        redis = fleet.redis()
        worker = fleet.worker(file, redis.url, usable_cores())
        gateway = fleet.gateway(file, redis.url)
        parts = {"workers": worker.pid, "redis": redis.pid, "gateway": gateway.pid}
        with Loader(gateway.grpc, "pose", BATCH_SIZE, seed=fresh_seed()) as loader:
            rate = measure(loader.forever(), seconds, parts)
        return rate, gateway.metric("sent_bytes_total") / gateway.metric("samples_total")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        file = write_pipelines(scratch, pose=coco_entry(coco_folder(Path(scratch))))
        for _ in range(arguments.rounds):
            if original := peer_rate("original", "pose", arguments.seconds):
                theirs.append(original)
                print(f"original  {original:6.1f} samples/s")
            rate, size = through_redis(file, arguments.seconds)
            ours.append(rate.samples_per_second)
            cpu = ", ".join(f"{name} {ms:.2f}" for name, ms in rate.cpu_ms_per_sample.items())
            print(f"batchwell {ours[-1]:6.1f} samples/s, {size / 1e6:.3f} MB each; CPU ms: {cpu}")
    if theirs:
        print(f"ratio of medians: {statistics.median(ours) / statistics.median(theirs):.2f}x")


if __name__ == "__main__":
    main()
