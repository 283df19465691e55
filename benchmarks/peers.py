"""Measures the originals and other loaders, as a `peers.py` script defines them."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from batchwell_service.base.machine import usable_cores
from batchwell_service.base.processes import MALLOC_VARIABLES
from benchmarks.measure import WARM_UP_SECONDS, Rate, cpu_seconds
from tests.harness.batches import real_data

NAMES = {
    "original": "the original",
    "expert": "an expert's threads in the trainer",
    "torchvision": "torchvision",
    "timm": "timm",
    "dali": "DALI",
    "dalicrop": "DALI, decoding only the crop",
    "tfdata": "tf.data",
    "tfservice": "tf.data service",
    "grain": "Grain",
    "spdl": "SPDL",
}
WORKLOADS = {  # of each that runs others than "photos"
    "original": ("pose", "photos", "bucket"),
    "expert": ("photos", "imagenet"),
    "torchvision": ("imagenet", "heavy", "views", "boxes"),
    "timm": ("heavy",),
    "dali": ("photos", "imagenet"),
}
_MODULES = {"original": "torch", "dali": "nvidia.dali", "expert": "cykooz_resizer"}
_MODULES |= {"tfdata": "tensorflow", "tfservice": "tensorflow"}
_TUNED = {"dalicrop": ("dali", Path(__file__).with_name("dali_cropping.py"))}  # peer, script
# With a thread for each core, these leave part of the cores idle.
_THREADS_A_CORE = {"spdl": 2, "tfdata": 2, "tfservice": 2}
_ROOT = Path(__file__).parents[1]


def default_script() -> Path | None:
    script = (data := real_data()) and data.parent / "peers/peers.py"
    return script if script and script.exists() else None


def is_installed(peer: str) -> bool:
    module = _MODULES.get(_package(peer), _package(peer))
    look = f"import importlib.util as u, sys; sys.exit(not u.find_spec({module!r}))"
    return not subprocess.run([_interpreter(peer), "-c", look], capture_output=True).returncode


def peer_rate(script: Path, peer: str, workload: str, coco: Path, seconds: float) -> Rate:
    """A peer gets the allocator settings of our workers. They don't help the originals."""
    threads = _THREADS_A_CORE.get(peer, 1) * usable_cores()
    script = _TUNED[peer][1] if peer in _TUNED else script
    arguments = [script, peer, workload, coco, threads, WARM_UP_SECONDS, seconds]
    command = [_interpreter(peer), "-m", "benchmarks.peer_process", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w+") as log:
        variables = (
            os.environ | {"TMPDIR": scratch} | ({} if peer == "original" else MALLOC_VARIABLES)
        )
        process = subprocess.Popen(
            command, stderr=log, cwd=_ROOT, env=variables, process_group=0, **pipes
        )
        try:
            marks = (line.split()[1:] for line in process.stdout if line.startswith("mark "))
            next(marks)
            before = cpu_seconds(process.pid, True)
            samples, elapsed = map(float, next(marks))
            spent = cpu_seconds(process.pid, True) - before
        except StopIteration:
            log.seek(0)
            sys.exit(f"error: {NAMES[peer]} failed on {workload}:\n{log.read()[-2000:]}")
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return Rate(samples / elapsed, {"all": 1000 * spent / samples})


def _package(peer: str) -> str:
    return _TUNED[peer][0] if peer in _TUNED else peer


def _interpreter(peer: str) -> str:
    """The peers' packages clash, so each may name an interpreter of its own."""
    return os.environ.get(f"BATCHWELL_BENCH_{_package(peer).upper()}", sys.executable)
