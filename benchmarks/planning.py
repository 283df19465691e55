"""The cost of putting an epoch in order: in buckets, and end to end for a very large set."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchwell import Loader
from batchwell_service.data.plan import Plan
from batchwell_service.recipes.buckets.layout import Layout
from batchwell_service.recipes.buckets.options import BucketsOptions
from benchmarks.measure import use_scratch_cache
from benchmarks.tables import peak_megabytes
from tests.harness.processes import Fleet
from tests.harness.toy import write_pipelines

ROWS, GLOBAL_BATCH_SIZE = 1_000_000, 256
STEP_SECONDS = 0.02  # of the trainer
BEFORE_THE_END = 100 * GLOBAL_BATCH_SIZE
CASES = {
    "buckets": {"density": [384**2]},
    "three densities, p_random_ratio": {
        "density": [256**2, 512**2, 1024**2],
        "p_random_ratio": 0.1,
    },
    "resolution 1024, upscale: false": {"resolution": 1024, "upscale": False},
    "the same at factor 8": {"resolution": 1024, "upscale": False, "factor": 8},
}


def seconds_to_plan(plan: Plan) -> float:
    started = time.perf_counter()
    plan.epoch(0).step_at(0)
    return time.perf_counter() - started


def buckets() -> None:
    sizes = np.random.default_rng(0).integers(200, 3000, (ROWS, 2))
    print(
        f"no buckets: {seconds_to_plan(Plan(ROWS, None, True, 0, GLOBAL_BATCH_SIZE, False)):.2f} s"
    )
    for name, options in CASES.items():
        started = time.perf_counter()
        layout = Layout(sizes, BucketsOptions.parse(options, name))
        layout.signature()
        sorting = time.perf_counter() - started
        plan = Plan(ROWS, layout.buckets, True, 0, GLOBAL_BATCH_SIZE, False, layout.grouping())
        print(
            f"{name}: {seconds_to_plan(plan):.2f} s an epoch, after {sorting:.2f} s at the start "
            f"for sorting into {len(layout.shapes)} buckets"
        )


def waits(loader: Loader, steps: int) -> list[float]:
    """For each batch, on into the next epoch."""
    found, asked = [], time.perf_counter()
    for _ in itertools.islice(itertools.chain(loader, later_epoch(loader)), steps):
        found.append(time.perf_counter() - asked)
        time.sleep(STEP_SECONDS)
        asked = time.perf_counter()
    return found


def later_epoch(loader: Loader) -> Iterator[Any]:
    yield from loader


def end_to_end(rows: int, shuffle: bool) -> None:
    """The first times count from the start of the gateway's process."""
    with tempfile.TemporaryDirectory() as scratch, Fleet(Path(scratch, "logs")) as fleet:
        use_scratch_cache(Path(scratch))
        entry = {"source": {"type": "benchmarks.row_numbers:RowNumbers", "count": rows}}
        started = time.perf_counter()
        gateway = fleet.gateway(write_pipelines(fleet.folder, it=entry), workers=1)
        ready = time.perf_counter() - started
        with Loader(gateway.grpc, "it", GLOBAL_BATCH_SIZE, shuffle=shuffle) as loader:
            next(iter(loader))
            first, state = time.perf_counter() - started, loader.state_dict()
        print(f"{rows:,} rows, shuffle={shuffle}: ready {ready:.1f} s, first batch {first:.1f} s")
        for title, position in (("the middle", rows // 2), ("the end", rows - BEFORE_THE_END)):
            with Loader(gateway.grpc, "it", GLOBAL_BATCH_SIZE, shuffle=shuffle) as loader:
                loader.load_state_dict(state | {"position": position})
                resumed, *later = waits(loader, 2 * BEFORE_THE_END // GLOBAL_BATCH_SIZE)
                print(
                    f"  resumed near {title}: first batch {resumed:.2f} s, then waits of "
                    f"{np.median(later) * 1e3:.1f} ms, at most {max(later) * 1e3:.1f} ms, "
                    f"up to epoch {loader.state_dict()['epoch']}"
                )
        peaks = [peak_megabytes(each) for each in (gateway.pid, gateway.children()[0].pid)]
        print(
            f"  peak {peaks[0]:.0f} MB in the gateway, {peaks[1]:.0f} MB in the worker", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="such as 100000000; without it, times buckets")
    if (rows := parser.parse_args().rows) is None:
        buckets()
        return
    for shuffle in (True, False):
        end_to_end(rows, shuffle)


if __name__ == "__main__":
    main()
