"""Lightning and Accelerate treat a dataset's loader as torch's, and can also resume it."""

import json

import pytest

from batchwell.torch import DataLoader
from tests.harness.vision import import_torchvision
from tests.trainers import dataset_runs
from tests.trainers.launching import TORCHRUN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore")]

RUN = """
from tests.harness.vision import import_torchvision
import_torchvision()
__import__("runpy").run_module("tests.trainers.dataset_runs", run_name="__main__")
"""


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_two_ranks_get_the_rows_that_torchs_loader_gives_them(launch, tmp_path, framework):
    (tmp_path / "run.py").write_text(RUN)
    launch(*TORCHRUN, "run.py", framework, ACCELERATE_USE_CPU="1").finish()
    ranks = [json.loads((tmp_path / f"rank_{rank}.json").read_text()) for rank in (0, 1)]
    for results in ranks:
        ours, theirs = (
            [step[:3] + step[4:] for step in results[who]] for who in ("ours", "theirs")
        )
        assert ours == theirs and len(ours) == 12
        for done, steps in results["resumed"].items():
            assert [step[2:] for step in steps] == [
                step[2:] for step in results["ours"][int(done) :]
            ]
    first_epoch = {row for results in ranks for step in results["ours"][:4] for row in step[2]}
    assert first_epoch == set(range(16 if framework == "lightning" else 15))


@pytest.mark.parametrize(
    ("when", "arguments"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"estimates": True}),
        ({"every_n_train_steps": 1}, {"limit_train_batches": 2}),
        ({"save_on_train_epoch_end": True}, {}),
        ({"save_on_train_epoch_end": True}, {"estimates": True, "limit_train_batches": 2}),
        ({"save_on_train_epoch_end": True}, {"stop": 4}),
    ],
)
def test_lightning_goes_on_from_each_checkpoint_as_if_it_had_not_stopped(tmp_path, when, arguments):
    import_torchvision()
    going_on = {"length": 6} | arguments | {"stop": None}
    whole = dataset_runs.fit(DataLoader, **going_on)
    dataset_runs.fit(DataLoader, when | {"dirpath": tmp_path}, length=6, **arguments)
    checkpoints = list(tmp_path.glob("*.ckpt"))
    assert len(checkpoints) >= 2
    for path in checkpoints:
        assert (
            dataset_runs.fit(DataLoader, checkpoint=path, **going_on) == whole[int(path.stem) :]
        ), path
