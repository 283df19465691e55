"""What one job costs another that shares its workers and its gateway."""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import batchwell
from batchwell import Loader
from benchmarks.measure import BATCH_SIZE, fresh_seed, measure, use_scratch_cache
from tests.harness.processes import Fleet, wait_until
from tests.harness.toy import toy_entry, write_pipelines

_LIGHT_SECONDS, _TIMES_AS_HEAVY = 0.001, 50
_BURNING = """
import time

class Burning:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        until = time.thread_time() + self.seconds
        while time.thread_time() < until:
            pass
        return {"index": index}
"""


def burning(seconds: float) -> dict:
    source = {"type": "python", "factory": "burning:Burning", "args": {"seconds": seconds}}
    return {"source": source | {"overridable": {"seconds": {"min": 0, "max": 1}}}}


@contextmanager
def beside(loader: Loader) -> Iterator[list[int]]:
    """Runs a job meanwhile, and counts its batches."""
    batches: list[int] = []

    def train() -> None:
        with suppress(batchwell.Error):
            batches.extend(1 for _ in loader.forever())

    len(loader)
    (thread := threading.Thread(target=train)).start()
    try:
        yield batches
    finally:
        loader.close()
        thread.join()


def light_rate(url: str, seconds: float) -> float:
    with Loader(url, "light", BATCH_SIZE, seed=fresh_seed()) as loader:
        return measure(loader.forever(), seconds, {}, warm_up=0.5).samples_per_second


def share_kept(url: str, seconds: float, pipeline: str, /, **options: float) -> str:
    alone = light_rate(url, seconds)
    with beside(Loader(url, pipeline, BATCH_SIZE, seed=fresh_seed(), options=options)) as batches:
        wait_until(lambda: batches)
        light_rate(url, 2)  # a newcomer gets more than its share at first
        shared = light_rate(url, seconds)
    return f"{shared:,.0f} of {alone:,.0f} samples/s, {shared / alone:.0%}"


def seconds_held(gateway) -> float:
    def busy() -> int:
        return sum(worker["busy"] for worker in gateway.status()["workers"])

    wait_until(lambda: not busy())
    with beside(Loader(gateway.grpc, "heavy", 5000, seed=fresh_seed())):
        wait_until(busy)
    left = time.perf_counter()
    wait_until(lambda: not busy(), longest_pause=0.03)
    return time.perf_counter() - left


def longest_wait_beside_ordering(url: str) -> str:
    """The small job's epochs are short, so it has orders of its own to wait for."""
    waits = []
    with Loader(url, "small", BATCH_SIZE, seed=fresh_seed()) as small:
        next(batches := small.forever())
        began = time.perf_counter()
        with beside(Loader(url, "huge", BATCH_SIZE, seed=fresh_seed())) as huge_batches:
            while not huge_batches:
                asked = time.perf_counter()
                next(batches)
                waits.append(time.perf_counter() - asked)
                time.sleep(0.01)
    return (
        f"{max(waits):.2f} s (median {statistics.median(waits):.3f} s) in the "
        f"{time.perf_counter() - began:.1f} s until its first batch"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rows", type=int, default=50_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Fleet(scratch) as fleet:
        use_scratch_cache(Path(scratch))
        Path(scratch, "burning.py").write_text(_BURNING)
        heavy = _TIMES_AS_HEAVY * _LIGHT_SECONDS
        file = write_pipelines(scratch, light=burning(_LIGHT_SECONDS), heavy=burning(heavy))
        for broker, url in (("embedded", None), ("Redis", fleet.redis().url)):
            gateway = fleet.gateway(file, url, workers=2)
            print(f"{broker}: a light job beside one that costs {_TIMES_AS_HEAVY} times as much")
            print("  on another pipeline:", share_kept(gateway.grpc, arguments.seconds, "heavy"))
            kept = share_kept(gateway.grpc, arguments.seconds, "light", seconds=heavy)
            print("  on its own pipeline:", kept)
            held = [seconds_held(gateway) for _ in range(3)]
            print(
                f"  5,000 slow samples hold the workers for {max(held):.1f} s at most after a quit"
            )
            gateway.kill()
        file = write_pipelines(scratch, small=toy_entry(256), huge=toy_entry(arguments.rows))
        waited = longest_wait_beside_ordering(fleet.gateway(file, workers=2).grpc)
        print(f"the longest wait beside a job of {arguments.rows:,} rows: {waited}")


if __name__ == "__main__":
    main()
