"""This checkout through Redis and gRPC, beside other checkouts or with a library in a part's place.

Two services run at the same time on the same cores, so that the machine's drift meets both alike.
Taking turns leaves errors of 5 to 10%, which would hide what is asked here.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from batchwell_service.base.machine import usable_cores
from benchmarks.measure import BATCH_SIZE, WARM_UP_SECONDS, coco_folder, cpu_seconds, fresh_seed
from benchmarks.stand_ins import STAND_INS
from benchmarks.workloads import write_workload
from tests.harness.processes import ROOT, Fleet, environment, free_port

WORKLOADS = ("pose", "photos", "bucket", "cached", "heavy", "views")
# It uses only what every release has. Each line that it reads is a time to take batches for.
_TRAINER = """
import sys, time, batchwell
address, name, size, seed = sys.argv[1:]
batches = batchwell.Loader(address, name, int(size), seed=int(seed)).forever()
next(batches)
for line in sys.stdin:
    started, samples = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < float(line):
        samples += len(next(batches)["index"])
    print(samples, elapsed, flush=True)
"""
_HOOK = """
import sys
if any(word.startswith("batchwell_service") for word in sys.orig_argv):
    import benchmarks.stand_ins
    benchmarks.stand_ins.{}()
"""


class Service:
    def __init__(self, fleet: Fleet, file: Path, name: str, paths: list[Path]) -> None:
        self._fleet, redis, port = fleet, fleet.redis(), free_port()
        self._variables = environment(PYTHONPATH=os.pathsep.join(map(str, paths)))
        command, shared = ["-m", "batchwell_service"], [file, "--redis", redis.url, "--workers"]
        ports = ["--grpc-port", port, "--http-port", free_port()]
        worker = self._start(*command, "worker", *shared, usable_cores())
        gateway = self._start(*command, "serve", *shared, 0, *ports)
        arguments = f"grpc://127.0.0.1:{port}", name, BATCH_SIZE, fresh_seed()
        self._trainer = self._start("-c", _TRAINER, *arguments)
        self._pids = [redis.pid, worker.pid, gateway.pid, self._trainer.pid]

    def _start(self, *words: object) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [sys.executable, "-P", *map(str, words)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=self._variables,
        )
        self._fleet.enter_context(process)
        self._fleet.callback(process.kill)
        return process

    def take(self, seconds: float) -> tuple[float, float]:
        """Samples a second, and all processes' CPU ms a sample."""
        before = sum(cpu_seconds(pid, True) for pid in self._pids)
        print(seconds, file=self._trainer.stdin, flush=True)
        samples, elapsed = map(float, self._trainer.stdout.readline().split())
        spent = sum(cpu_seconds(pid, True) for pid in self._pids) - before
        return samples / elapsed, 1000 * spent / samples


def paths_of(root: Path) -> list[Path]:
    return [root / "clients/python", root / "service", root]


def rivals(scratch: Path, workload: str, arguments: argparse.Namespace) -> dict[str, list[Path]]:
    """The import path of each."""

    found = {each.name: paths_of(each.absolute()) for each in arguments.against}
    inherited = map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    libraries = [*paths_of(ROOT), *inherited]
    for stand_in, workloads in STAND_INS.items() if arguments.libraries else ():
        if workload in workloads:
            (folder := scratch / stand_in.__name__).mkdir(exist_ok=True)
            (folder / "sitecustomize.py").write_text(_HOOK.format(stand_in.__name__))
            found[f"with {stand_in.__name__}"] = [folder, *libraries]
    return found


def compare(scratch: Path, coco: Path, workload: str, arguments: argparse.Namespace) -> None:
    name, cache = ("photos", "4GB") if workload == "cached" else (workload, None)
    file = write_workload(scratch, coco, name, cache)
    for who, paths in rivals(scratch, workload, arguments).items():
        with Fleet(scratch / "logs") as fleet, ThreadPoolExecutor(2) as threads:
            pair = [Service(fleet, file, name, each) for each in (paths_of(ROOT), paths)]
            times = [0.1, WARM_UP_SECONDS, *[arguments.seconds] * arguments.rounds]
            rounds = [list(threads.map(Service.take, pair, [each] * 2)) for each in times]
        rates, costs = np.array(rounds[2:]).T
        ratios = (
            f"{a.mean() / b.mean():.3f} ± {statistics.stdev(a / b) / len(a) ** 0.5:.3f}"
            for a, b in (rates, costs[::-1])
        )
        both = "{:.0f}, {:.0f}".format(*rates.mean(axis=1))
        print(f"| {workload} | {who} | {both} | {' | '.join(ratios)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", type=Path, default=[], help="other checkouts")
    parser.add_argument("--libraries", action="store_true", help="needs cykooz.resizer")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=8, metavar="N")
    arguments = parser.parse_args()
    print("| workload | beside | samples/s, ours and its | our rate over its | its CPU over ours |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        coco = coco_folder(Path(name))
        for workload in arguments.only:
            compare(Path(name), coco, workload, arguments)


if __name__ == "__main__":
    main()
