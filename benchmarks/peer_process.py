"""Runs one loader of a peers script, in that peer's own interpreter, which may lack our packages.

It marks the start and the end of the timed part, and waits at the end so that its CPU can be read.
"""

import itertools
import os
import runpy
import sys
import time

_LEAST_BATCHES = 30


def run(script: str, peer: str, workload: str, coco: str, threads: str, *times: str) -> None:
    from pathlib import Path

    if peer in ("original", "torchvision", "timm"):
        from tests.harness.vision import import_torchvision

        import_torchvision()
    loader = runpy.run_path(script)[peer]
    loader.__globals__["CORES"] = int(threads)
    sizes = loader(workload, Path(coco))
    next(sizes)
    for seconds, least in zip(map(float, times), (0, _LEAST_BATCHES), strict=True):
        started, samples, rounds = time.perf_counter(), 0, 0
        while (elapsed := time.perf_counter() - started) < seconds or rounds * int(threads) < least:
            # Its workers finish their batches together, so stopping between them would miscount.
            samples, rounds = samples + sum(itertools.islice(sizes, int(threads))), rounds + 1
        print(f"\nmark {samples} {elapsed}", flush=True)
    sys.stdin.read()
    os._exit(0)  # tf.data's worker would retry its stopped dispatcher for ever


if __name__ == "__main__":
    run(*sys.argv[1:])
