"""What the benchmarks share: the data, and rates with CPU per process."""

import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from batchwell_service.figures import write_figure_set
from tests.harness.batches import real_data
from tests.harness.vision import run_script_with_torchvision

BATCH_SIZE = 32
_WARM_UP_BATCHES = 8


@dataclass
class Rate:
    samples_per_second: float
    cpu_ms_per_sample: dict[str, float]


def fresh_seed() -> int:
    return secrets.randbits(48)


def use_scratch_cache(scratch: Path) -> None:
    os.environ["BATCHWELL_CACHE_DIR"] = str(scratch / "cache")


def coco_folder(scratch: Path) -> Path:
    """The real photos if BATCHWELL_TEST_DATA names them, else drawn figures."""
    use_scratch_cache(scratch)
    data = real_data()
    return data / "coco" if data else write_figure_set(scratch / "figures").parent


def peer_rate(peer: str, workload: str, seconds: float) -> float | None:
    """Runs the `peers/peers.py` that lies beside the real data, if there is one."""
    data = real_data()
    script = data and data.parent / "peers/peers.py"
    if not script or not script.exists():
        return None
    arguments = [peer, workload, f"--seconds={seconds}"]
    if peer == "original":
        output = run_script_with_torchvision(script, *arguments)
    else:  # the peers' packages clash, so each may name an interpreter of its own
        python = os.environ.get(f"BATCHWELL_BENCH_{peer.upper()}", sys.executable)
        run = subprocess.run([python, script, *arguments], capture_output=True, text=True)
        if "ModuleNotFoundError" in run.stderr:
            return None
        run.check_returncode()
        output = run.stdout
    return float(json.loads(output.splitlines()[-1])["samples_per_s"])


def cpu_seconds(pid: int, with_children: bool) -> float:
    process = psutil.Process(pid)
    family = [process, *(process.children(recursive=True) if with_children else ())]
    return sum(sum(member.cpu_times()[:2]) for member in family)


def measure(batches: Iterator[Any], seconds: float, parts: Mapping[str, int]) -> Rate:
    """`parts` names the processes whose CPU is counted, each with its children."""

    def cpu() -> dict[str, float]:
        used = {name: cpu_seconds(pid, True) for name, pid in parts.items()}
        return used | {"trainer": cpu_seconds(os.getpid(), False)}

    for _ in range(_WARM_UP_BATCHES):
        next(batches)
    before, started, samples = cpu(), time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        samples += len(next(batches)["index"])
    spent = {name: 1000 * (used - before[name]) / samples for name, used in cpu().items()}
    return Rate(samples / elapsed, spent)
