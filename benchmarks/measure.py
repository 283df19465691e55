"""What the benchmarks share: the data, and rates with CPU per process."""

import os
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from batchwell_service.cli.figures import write_figure_set
from tests.harness.batches import real_data

BATCH_SIZE = 32
WARM_UP_SECONDS = 12.0  # Redis takes this long to stop faulting fresh pages in


@dataclass
class Rate:
    samples_per_second: float
    cpu_ms_per_sample: dict[str, float]


def fresh_seed() -> int:
    return secrets.randbits(48)


def use_scratch_cache(scratch: Path) -> None:
    os.environ["BATCHWELL_CACHE_DIR"] = str(scratch / "cache")


def coco_folder(scratch: Path, own: Path | None = None) -> Path:
    """The user's own, else the real photos if BATCHWELL_TEST_DATA names them, else drawn ones."""
    use_scratch_cache(scratch)
    if own:
        return own.absolute()
    data = real_data()
    return data / "coco" if data else write_figure_set(scratch / "figures").parent


def cpu_seconds(pid: int, with_children: bool) -> float:
    process = psutil.Process(pid)
    family = [process, *(process.children(recursive=True) if with_children else ())]
    return sum(sum(member.cpu_times()[:2]) for member in family)


def measure(
    batches: Iterator[Any],
    seconds: float,
    parts: Mapping[str, int | list[int]],
    warm_up: float | None = None,
) -> Rate:
    """`parts` names the processes whose CPU is counted, each with its children."""

    def cpu() -> dict[str, float]:
        used = {
            name: sum(cpu_seconds(pid, True) for pid in ([ids] if isinstance(ids, int) else ids))
            for name, ids in parts.items()
        }
        return used | {"trainer": cpu_seconds(os.getpid(), False)}

    next(batches)
    _take(batches, warm_up or WARM_UP_SECONDS)
    before = cpu()
    samples, elapsed = _take(batches, seconds)
    spent = {name: 1000 * (used - before[name]) / samples for name, used in cpu().items()}
    return Rate(samples / elapsed, spent)


def _take(batches: Iterator[Any], seconds: float) -> tuple[int, float]:
    started, samples = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        samples += len(next(batches)["index"])
    return samples, elapsed
