"""Seconds to plan an epoch of a million rows, from the pictures' sizes to the first step."""

import time

import numpy as np

from batchwell_service.data.plan import Plan
from batchwell_service.recipes.buckets.layout import Layout
from batchwell_service.recipes.buckets.options import BucketsOptions

ROWS, GLOBAL_BATCH_SIZE = 1_000_000, 256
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


def main() -> None:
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


if __name__ == "__main__":
    main()
