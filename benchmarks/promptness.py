"""Start-up, memory and waiting of the pose pipeline, and its rate over a slow link."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from batchwell import Loader
from batchwell_service.base.machine import usable_cores
from benchmarks.measure import BATCH_SIZE, coco_folder, fresh_seed, measure
from benchmarks.slow_link import slow_link
from benchmarks.workloads import write_workload
from tests.harness.processes import Fleet

_DEMAND = 0.8


def loader_of(url: str) -> Loader:
    return Loader(url, "pose", BATCH_SIZE, seed=fresh_seed())


def ready_seconds(fleet: Fleet, file: Path) -> float:
    started = time.perf_counter()
    gateway = fleet.gateway(file, workers=usable_cores())
    seconds = time.perf_counter() - started
    gateway.kill()
    return seconds


def first_batch_seconds(url: str) -> float:
    time.sleep(1)  # for the workers to finish what the last loader left
    with loader_of(url) as loader:
        started = time.perf_counter()
        next(iter(loader))
        return time.perf_counter() - started


def rate(url: str, seconds: float) -> float:
    with loader_of(url) as loader:
        return measure(loader.forever(), seconds, {}).samples_per_second


def waiting_share(url: str, samples_a_second: float, seconds: float) -> tuple[float, int]:
    """Of a trainer that loops over epochs, after the first; and how many epochs that was."""
    with loader_of(url) as loader:

        def epoch() -> float:
            worked = 0.0
            for batch in loader:
                began = time.perf_counter()
                time.sleep(len(batch["index"]) / samples_a_second)
                worked += time.perf_counter() - began
            return worked

        epoch()
        started, worked = time.perf_counter(), 0.0
        while (elapsed := time.perf_counter() - started) < seconds:
            worked += epoch()
        return 1 - worked / elapsed, loader.epoch


def peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--milliseconds", type=int, default=20)
    arguments = parser.parse_args()
    seconds, rounds = arguments.seconds, range(arguments.rounds)
    with tempfile.TemporaryDirectory() as scratch, Fleet(Path(scratch, "logs")) as fleet:
        file = write_workload(Path(scratch), coco_folder(Path(scratch)), "pose")
        ready_seconds(fleet, file)  # builds the index, and compiles what is not compiled yet
        ready = statistics.median(ready_seconds(fleet, file) for _ in rounds)
        print(f"a warm serve is ready in {ready:.2f} s")

        redis = fleet.redis()
        worker = fleet.worker(file, redis.url, usable_cores())
        gateway = fleet.gateway(file, redis.url)
        full = statistics.median(rate(gateway.grpc, seconds) for _ in rounds)
        print(f"the service makes {full:.0f} samples/s")
        first = statistics.median(first_batch_seconds(gateway.grpc) for _ in rounds)
        print(f"the first batch comes {first:.2f} s after iter()")
        share, epochs = waiting_share(gateway.grpc, _DEMAND * full, 4 * seconds)
        print(f"a trainer that asks for {_DEMAND:.0%} waits {share:.2%} of {epochs} epochs")

        links = [slow_link(fleet, gateway.grpc_port, ms) for ms in (0, arguments.milliseconds)]
        ports = [gateway.grpc_port, *links]
        rates = [[rate(f"grpc://127.0.0.1:{port}", seconds) for port in ports] for _ in rounds]
        direct, near, far = map(statistics.median, zip(*rates, strict=True))
        print(
            f"with delay {far:.0f} samples/s: {far / near:.0%} of the same relay without delay, "
            f"and {far / direct:.0%} of no relay"
        )
        peak = max(peak_bytes(child.pid) for child in worker.children())
        print(f"a worker process has held {peak / 1e6:.0f} MB at most")


if __name__ == "__main__":
    main()
