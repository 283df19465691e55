"""How one stream's rate grows with workers, for a recipe that sleeps in place of computing."""

import argparse
import tempfile
import time
from pathlib import Path

from batchwell import Loader
from benchmarks.measure import fresh_seed, use_scratch_cache
from tests.harness.processes import Fleet, wait_until
from tests.harness.toy import toy_entry, write_pipelines

BATCH_SIZE, SECONDS_A_SAMPLE = 32, 0.01  # about what a pose sample costs
PROCESSES_A_MACHINE = 8


def rate(address: str, workers: int, seconds: float) -> float:
    """Timed over whole rounds of batches, since equal workers finish in bursts."""
    with Loader(address, "toy", BATCH_SIZE, seed=fresh_seed()) as loader:
        batches = loader.forever()
        for _ in range(4 * workers):
            next(batches)
        started, rounds = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            for _ in range(workers):
                next(batches)
            rounds += 1
        return rounds * workers * BATCH_SIZE / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--cluster", action="store_true", help="use a three-shard cluster")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Fleet(scratch) as fleet:
        use_scratch_cache(Path(scratch))
        file = write_pipelines(scratch, toy=toy_entry(5000, sleep=SECONDS_A_SAMPLE, size=1024))
        url = (fleet.cluster() if arguments.cluster else fleet.redis()).url
        gateway, running, rates = fleet.gateway(file, url), 0, {}
        for workers in (1, 2, 4, 8, 16, 32):
            while running < workers:
                added = min(workers - running, PROCESSES_A_MACHINE)
                fleet.worker(file, url, added)
                running += added
            wait_until(lambda count=workers: gateway.metric("workers") == count)
            rates[workers] = rate(gateway.grpc, workers, arguments.seconds)
            share = rates[workers] / (workers * rates[1])
            print(f"{workers:2} workers: {rates[workers]:6.0f} samples/s, {share:.1%} of linear")


if __name__ == "__main__":
    main()
