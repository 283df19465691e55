"""One stream's rate when a slow worker joins four, and the work done twice when none is slow."""

import argparse
import tempfile
import time
from pathlib import Path

from batchwell import Loader
from benchmarks.measure import BATCH_SIZE, fresh_seed, use_scratch_cache
from tests.harness.processes import Fleet, wait_until
from tests.harness.toy import toy_entry, write_pipelines
from tests.harness.watching import series

_HEALTHY = 4


def run(gateway, seconds: float) -> tuple[float, str]:
    """From the loader's first batch on, so that finding the slow worker out counts too."""
    late = series(gateway, "retries_total")["late",]
    with Loader(gateway.grpc, "toy", BATCH_SIZE, seed=fresh_seed()) as loader:
        next(batches := loader.forever())
        waits, began = [], time.perf_counter()
        while (asked := time.perf_counter()) - began < seconds or len(waits) % _HEALTHY:
            next(batches)
            waits.append(time.perf_counter() - asked)
    late, rate = series(gateway, "retries_total")["late",] - late, len(waits) / sum(waits)
    return rate, (
        f"{rate * BATCH_SIZE:.0f} samples/s, longest wait {max(waits):.1f} s, "
        f"{late:.0f} of {len(waits)} batches given to a second worker"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--sleep", type=float, default=0.025, help="seconds a sample")
    parser.add_argument("--slowness", type=float, nargs="+", default=[20, 4])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Fleet(scratch) as fleet:
        use_scratch_cache(Path(scratch))
        file = write_pipelines(scratch, toy=toy_entry(5000, sleep=arguments.sleep, size=1024))
        url = fleet.redis().url
        for _ in range(_HEALTHY):
            fleet.worker(file, url, wait=False)
        gateway = fleet.gateway(file, url)
        wait_until(lambda: gateway.metric("workers") == _HEALTHY)
        alone, figures = run(gateway, arguments.seconds)
        print(f"{_HEALTHY} workers: {figures}")
        for slowness in arguments.slowness:
            slow = fleet.worker(file, url, TOY_SLOWNESS=str(slowness))
            wait_until(lambda: gateway.metric("workers") == _HEALTHY + 1)
            rate, figures = run(gateway, arguments.seconds)
            print(f"and one {slowness:g} times slower: {rate / alone:.0%}, {figures}", flush=True)
            slow.kill()
            wait_until(lambda: gateway.metric("workers") == _HEALTHY)


if __name__ == "__main__":
    main()
