"""How one stream's rate grows with workers, for a recipe that sleeps in place of computing."""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from batchwell import Loader
from benchmarks.measure import BATCH_SIZE, fresh_seed, use_scratch_cache
from tests.harness.processes import Fleet, wait_until
from tests.harness.toy import toy_entry, write_pipelines

PROCESSES_A_MACHINE = 8


def rate(address: str, workers: int, seconds: float) -> float:
    """Timed over whole rounds of batches, since equal workers finish in bursts."""
    with Loader(address, "toy", BATCH_SIZE, seed=fresh_seed()) as loader:
        batches = loader.forever()
        for _ in range(3 * workers):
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
    parser.add_argument("--sleep", type=float, default=0.025, help="seconds a sample")
    parser.add_argument("--cluster", action="store_true", help="use a three-shard cluster")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Fleet(scratch) as fleet:
        use_scratch_cache(Path(scratch))
        file = write_pipelines(scratch, toy=toy_entry(5000, sleep=arguments.sleep, size=1024))
        url = (fleet.cluster() if arguments.cluster else fleet.redis()).url
        gateway, running, rates = fleet.gateway(file, url), 0, {}
        for workers in (1, 2, 4, 8, 16, 32):
            while running < workers:
                added = min(workers - running, PROCESSES_A_MACHINE)
                fleet.worker(file, url, added)
                running += added
            wait_until(lambda count=workers: gateway.metric("workers") == count)
            psutil.cpu_percent()
            rates[workers] = rate(gateway.grpc, workers, arguments.seconds)
            share = rates[workers] / (workers * rates[1])
            print(
                f"{workers:2} workers: {rates[workers]:6.0f} samples/s, {share:.1%} of linear, "
                f"the machine {psutil.cpu_percent():.0f}% busy"
            )


if __name__ == "__main__":
    main()
