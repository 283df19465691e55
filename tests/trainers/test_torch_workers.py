import json
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("in_torch_workers.py")
REPEATING = ["copied", "copied with a rank", "made in the worker", "endless"]
REPEATING += ["split by the dataset", "one rank for all"]


def outcomes(launch, target, start_method, ways):
    run = launch(SCRIPT, target, start_method, json.dumps(ways)).finish()
    return json.loads(run.await_log("outcomes (.*)")[1])


def is_refused(items):
    return any("every batch would arrive 2 times" in str(item) for item in items[:2])


def test_forked_workers_give_each_row_once_or_an_error(toys, launch, preload):
    preload("torch")
    ways = dict.fromkeys([*REPEATING, "dealt", "dealt in blocks"], 2) | {"alone": 1, "no epoch": 1}
    found = outcomes(launch, toys.grpc, "fork", ways)
    assert [way for way in ways if is_refused(found[way])] == REPEATING
    assert sorted(found["dealt"]) == sorted(found["alone"]) == list(range(22))
    assert len(found["dealt in blocks"]) == len(set(found["dealt in blocks"])) == 11
    (error,) = found["no epoch"]
    assert "each new worker would repeat epoch 0" in error


@pytest.mark.slow
def test_spawned_workers_give_each_row_once_or_an_error(toys, launch):
    found = outcomes(launch, toys.grpc, "spawn", {"copied": 2, "dealt": 2})
    assert is_refused(found["copied"]) and sorted(found["dealt"]) == list(range(22))


def test_the_numpy_loader_imports_no_torch(toys, launch):
    source = (
        f"import sys, batchwell; batches = list(batchwell.Loader({toys.grpc!r}, 'toy', 4)); "
        "print(len(batches), 'torch' in sys.modules)"
    )
    assert launch("-c", source).finish().log.splitlines()[-1] == "6 False"
