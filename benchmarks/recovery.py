"""How long a lost worker delays a stream, how long a resume takes, and what sharing saves."""

import os
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batchwell import Loader
from benchmarks.measure import BATCH_SIZE, coco_folder, cpu_seconds, fresh_seed
from tests.harness.batches import coco_entry
from tests.harness.processes import Fleet, Gateway, Worker, wait_until
from tests.harness.toy import toy_entry, write_pipelines

ROWS = 1_000_000


def longest_wait(gateway: Gateway, victim: Worker, whole: bool, number: int) -> float:
    """The longest wait for a pose batch around the fault."""
    wait_until(lambda: gateway.metric("workers") == 2)
    with Loader(gateway.grpc, "pose", BATCH_SIZE, seed=fresh_seed()) as loader:
        batches, waits = loader.forever(), []
        for step in range(16):
            if step == 4:
                victim.signal_group(number) if whole else os.kill(victim.children()[0].pid, number)
            started = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - started)
    if whole:
        victim.restart()
    return max(waits[4:])


def time_to_first_batch(gateway: Gateway, position: int) -> float:
    with Loader(gateway.grpc, "million", BATCH_SIZE, seed=fresh_seed()) as loader:
        loader.load_state_dict(loader.state_dict() | {"position": position})
        started = time.perf_counter()
        next(iter(loader))
        return time.perf_counter() - started


def workers_cpu(gateway: Gateway, workers: list[Worker], jobs: int) -> float:
    """CPU seconds that the workers spend on `jobs` trainers of the same 40 pose batches."""
    seed = fresh_seed()

    def train(number: int) -> None:
        time.sleep(0.3 * number)  # jobs never start quite together
        with Loader(gateway.grpc, "pose", BATCH_SIZE, seed=seed, normalize=False) as loader:
            for _ in zip(range(40), loader.forever(), strict=False):
                pass

    def spent() -> float:
        wait_until(lambda: not any(worker["busy"] for worker in gateway.status()["workers"]))
        return sum(cpu_seconds(worker.pid, with_children=True) for worker in workers)

    before = spent()
    with ThreadPoolExecutor(jobs) as threads:
        list(threads.map(train, range(jobs)))
    return spent() - before


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Fleet(scratch) as fleet:
        pose = coco_entry(coco_folder(Path(scratch)))
        file, url = write_pipelines(scratch, pose=pose, million=toy_entry(ROWS)), fleet.redis().url
        workers, gateway = [fleet.worker(file, url) for _ in range(2)], fleet.gateway(file, url)
        for position in (0, ROWS // 2, ROWS - BATCH_SIZE):
            seconds = statistics.median(time_to_first_batch(gateway, position) for _ in range(5))
            print(f"first batch from position {position:>7} of {ROWS}: {seconds:.3f} s")
        one, four = (workers_cpu(gateway, workers, jobs) for jobs in (1, 4))
        print(f"four jobs cost the workers {four / one:.2f}x the CPU of one")
        for whole in (False, True):
            for number in (signal.SIGKILL, signal.SIGSTOP):
                seconds = max(longest_wait(gateway, workers[0], whole, number) for _ in range(2))
                victim = "a whole worker" if whole else "one process"
                print(f"{number.name} to {victim}: longest wait {seconds:.1f} s")


if __name__ == "__main__":
    main()
