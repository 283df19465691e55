"""Lightning and Accelerate treat a dataset's loader as torch's, and can also resume it."""

import itertools
import json

import pytest
import torch
from torch.utils import data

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


@pytest.fixture
def accelerate():
    import_torchvision()
    import accelerate

    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_data_that_a_sampler_has_split_are_not_split_again(accelerate):
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    from batchwell._dataset.with_accelerate import take_over

    sampler = data.DistributedSampler(range(8), 2, 0)
    loader = DataLoader(range(8), sampler=sampler)
    prepared = accelerate.data_loader.prepare_data_loader(loader, None, 2, 0)
    take_over(prepared, DataLoader)
    wrapped = DataLoader(range(8), sampler=DistributedSamplerWrapper(sampler, 2, 0))
    for loader, advice in ((prepared, "accelerator.prepare"), (wrapped, "use_distributed_sampler")):
        with pytest.raises(ValueError, match=f"DistributedSampler splits .* again.*{advice}"):
            list(loader)


def test_a_sampler_inside_lightnings_resumes_with_its_own_generator():
    import_torchvision()
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    def make(rank):
        generator = torch.Generator().manual_seed(0)
        inner = data.WeightedRandomSampler([1] * 20, 20, False, generator)
        return DataLoader(range(20), None, sampler=DistributedSamplerWrapper(inner, 2, rank))

    loaders = [make(0), make(1)]
    runs = [itertools.chain(loader, loader, loader) for loader in loaders]
    assert [len(list(itertools.islice(run, 13))) for run in runs] == [13, 13]
    state = loaders[0].state_dict()
    for rank, run in enumerate(runs):
        (resumed := make(rank)).load_state_dict(state)
        assert [*resumed, *resumed] == list(run)


@pytest.mark.parametrize("before", ["a look", "a short pass", "set_epoch"])
def test_accelerate_resumes_where_its_count_of_epochs_is_not_that_of_the_passes(accelerate, before):
    def prepared():
        torch.manual_seed(0)
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        return accelerator.prepare(DataLoader(range(9), shuffle=True))

    loader, resumed = prepared(), prepared()
    if before == "set_epoch":
        loader.set_epoch(5)
    else:
        list(itertools.islice(loader, 1 if before == "a look" else 3))
    batches = iter(loader)
    seen = [next(batches) for _ in range(4)]
    resumed.load_state_dict(loader.state_dict())
    assert resumed.epoch == {"a look": 0, "a short pass": 1, "set_epoch": 5}[before]
    assert loader.step == 4 and sorted(torch.cat([*seen, *resumed]).tolist()) == list(range(9))


def test_lightning_saves_the_training_pass_of_a_loader_that_also_validates(tmp_path, caplog):
    import_torchvision()
    arguments = {"length": 8, "val_check_interval": 2, "limit_val_batches": 3}
    whole = dataset_runs.fit(DataLoader, {"dirpath": tmp_path}, **arguments)
    for step in (2, 6):
        resumed = dataset_runs.fit(DataLoader, checkpoint=tmp_path / f"{step}.ckpt", **arguments)
        assert resumed[:2] == whole[step : step + 2] and len(resumed) == len(whole) - step
    assert "miss rows" not in caplog.text
