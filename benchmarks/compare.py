"""A pipeline's rate through Redis and gRPC, in turns with another loader on the same cores."""

import statistics
from pathlib import Path

from batchwell import Loader
from batchwell_service.tuning import usable_cores
from benchmarks.measure import BATCH_SIZE, Rate, fresh_seed, measure, peer_rate
from tests.harness.processes import Fleet


def through_redis(file: Path, pipeline: str, seconds: float) -> tuple[Rate, float]:
    """The rate, and the bytes of a sample on the wire."""
    with Fleet(file.parent / "logs") as fleet:
        redis = fleet.redis()
        worker = fleet.worker(file, redis.url, usable_cores())
        gateway = fleet.gateway(file, redis.url)
        parts = {"workers": worker.pid, "redis": redis.pid, "gateway": gateway.pid}
        with Loader(gateway.grpc, pipeline, BATCH_SIZE, seed=fresh_seed()) as loader:
            rate = measure(loader.forever(), seconds, parts)
        return rate, gateway.metric("sent_bytes_total") / gateway.metric("samples_total")


def compare(
    file: Path, pipeline: str, peer: str, workload: str, seconds: float, rounds: int
) -> None:
    ours, theirs = [], []
    for _ in range(rounds):
        if other := peer_rate(peer, workload, seconds):
            theirs.append(other)
            print(f"{peer:9} {other:6.1f} samples/s")
        rate, size = through_redis(file, pipeline, seconds)
        ours.append(rate.samples_per_second)
        cpu = ", ".join(f"{name} {ms:.2f}" for name, ms in rate.cpu_ms_per_sample.items())
        print(f"batchwell {ours[-1]:6.1f} samples/s, {size / 1e6:.3f} MB each; CPU ms: {cpu}")
    if theirs:
        print(f"ratio of medians: {statistics.median(ours) / statistics.median(theirs):.2f}x")
