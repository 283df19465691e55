"""This checkout through Redis and gRPC, beside other checkouts or with a library in a part's place.

All services stay up and take short turns, so that the machine's drift meets them alike.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from batchwell_service.base.machine import usable_cores
from benchmarks.measure import BATCH_SIZE, WARM_UP_SECONDS, coco_folder, cpu_seconds, fresh_seed
from benchmarks.stand_ins import STAND_INS
from benchmarks.workloads import write_workload
from tests.harness.processes import ROOT, Fleet, environment, free_port

WORKLOADS = ("pose", "photos", "bucket", "cached")
_SETTLING_SECONDS = 0.7  # until what was made ahead during the others' turns is used up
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
        self.take(WARM_UP_SECONDS)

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


def entrants(scratch: Path, workload: str, arguments: argparse.Namespace) -> dict[str, list[Path]]:
    """The import path of each."""

    def paths_of(root: Path) -> list[Path]:
        return [root / "clients/python", root / "service", root]

    found = {"this checkout": paths_of(ROOT)}
    found |= {each.name: paths_of(each.absolute()) for each in arguments.against}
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
    with contextlib.ExitStack() as stack:
        services = {
            who: Service(stack.enter_context(Fleet(scratch / "logs" / who)), file, name, paths)
            for who, paths in entrants(scratch, workload, arguments).items()
        }
        turns: dict[str, list[tuple[float, float]]] = {who: [] for who in services}
        for number in range(arguments.rounds):
            for who in list(services)[:: -1 if number % 2 else 1]:
                services[who].take(_SETTLING_SECONDS)
                turns[who].append(services[who].take(arguments.seconds))
    ours = [rate for rate, _ in turns["this checkout"]]
    for who, results in turns.items():
        rates, costs = zip(*results, strict=True)
        ratios = [own / rate for own, rate in zip(ours, rates, strict=True)]
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        print(
            f"| {workload} | {who} | {statistics.mean(rates):.0f} | {statistics.mean(costs):.2f} "
            f"| {statistics.mean(ours) / statistics.mean(rates):.3f} ± {error:.3f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", type=Path, default=[], help="other checkouts")
    parser.add_argument("--libraries", action="store_true", help="needs cykooz.resizer")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=10, metavar="N")
    arguments = parser.parse_args()
    print("| workload | service | samples/s | CPU ms a sample | this checkout's rate over its |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        coco = coco_folder(Path(name))
        for workload in arguments.only:
            compare(Path(name), coco, workload, arguments)


if __name__ == "__main__":
    main()
