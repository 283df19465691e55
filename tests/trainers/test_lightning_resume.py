"""One device, in this process: from any checkpoint, a run goes on as if it had not stopped."""

import importlib
import pickle

import pytest
import torch

from batchwell import _ranks
from batchwell.torch import DataLoader
from tests.harness.batches import undisturbed
from tests.harness.toy import toy_entry, write_pipelines
from tests.harness.vision import import_torchvision
from tests.trainers.uneven import LENGTHS, Uneven

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore")]

EVERY_STEP, AFTER_VALIDATION = {"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}
AFTER_EPOCH = {"save_on_train_epoch_end": True}


@pytest.fixture(scope="module")
def gateway(module_fleet):
    uneven = toy_entry(8) | {"recipe": {"type": f"{Uneven.__module__}:Uneven"}}
    file = write_pipelines(module_fleet.folder, uneven=uneven, short=toy_entry(6))
    gateway = module_fleet.gateway(file, workers=1)
    gateway.file = file
    return gateway


def load(package="lightning.pytorch"):
    import_torchvision()
    return importlib.import_module(package)


def fit(gateway, *, package="lightning.pytorch", names=("uneven",), start=None, **arguments):
    """Returns the trainer, whose `seen` lists each step's epoch, number and rows."""
    lightning = load(package)
    estimates, stop = arguments.pop("estimates", True), arguments.pop("stop", None)
    saves_inside = arguments.pop("saves_inside", None)

    class Witness(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batches, batch_idx):
            if saves_inside:  # as Lightning's handler of Slurm's signal does
                trainer.save_checkpoint(saves_inside / f"{len(trainer.seen)}.ckpt")
            rows = [batch["index"].tolist() for batch in batches]
            trainer.seen.append((self.current_epoch, batch_idx, *rows))
            trainer.should_stop = len(trainer.seen) == stop
            return self.weight.sum()

        def validation_step(self, batch):
            trainer.validated.setdefault(self.current_epoch, []).extend(batch["index"].tolist())

        def configure_optimizers(self):
            assert not estimates or trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return [opened(name) for name in names]

        def val_dataloader(self):
            return opened("uneven")

    def opened(name):
        loaders.append(DataLoader(gateway.grpc, name, 4))
        return loaders[-1]

    settings = {"max_epochs": 4, "logger": False, "num_sanity_val_steps": 0} | arguments
    trainer = lightning.Trainer(
        accelerator="cpu",
        enable_checkpointing="callbacks" in arguments,
        enable_model_summary=False,
        **settings,
    )
    trainer.seen, trainer.validated, loaders = [], {}, []
    trainer.fit(Witness(), ckpt_path=start)
    for loader in loaders:
        loader.close()
    return trainer


def saver(folder, when, package="lightning.pytorch"):
    return load(package).callbacks.ModelCheckpoint(
        folder, "{step}", auto_insert_metric_name=False, save_top_k=-1, **when
    )


@pytest.fixture(scope="module")
def whole(gateway):
    rows = (batch["index"].tolist() for batch in undisturbed(gateway.file, "uneven", 4, epochs=4))
    return [(epoch, step, next(rows)) for epoch in range(4) for step in range(LENGTHS[epoch])]


@pytest.mark.parametrize(
    ("when", "arguments"),
    [
        (EVERY_STEP, {}),
        (EVERY_STEP, {"estimates": False}),
        (EVERY_STEP, {"max_steps": 13, "limit_val_batches": 0}),
        (EVERY_STEP, {"reload_dataloaders_every_n_epochs": 1}),
        (AFTER_EPOCH, {"package": "pytorch_lightning"}),
        (AFTER_EPOCH, {"max_steps": 13}),
        (AFTER_EPOCH, {"max_steps": 13, "limit_val_batches": 0}),
        (AFTER_VALIDATION, {"max_steps": 13}),
        (AFTER_VALIDATION, {"val_check_interval": 0.5}),
    ],
)
def test_every_checkpoint_resumes_exactly(gateway, whole, tmp_path, when, arguments):
    package = arguments.get("package", "lightning.pytorch")
    assert fit(gateway, callbacks=saver(tmp_path, when, package), **arguments).seen == whole
    paths = list(tmp_path.iterdir())
    assert len(paths) >= 4
    for path in paths:
        assert fit(gateway, start=path, **arguments).seen == whole[int(path.stem) :], path.name


@pytest.mark.parametrize("arguments", [{}, {"val_check_interval": 3}])
def test_each_epoch_is_validated_on_every_row(gateway, arguments):
    validated = fit(gateway, **arguments).validated
    assert list(map(sorted, validated.values())) == [list(range(8))] * 4


def test_a_run_that_is_resumed_after_every_step(gateway, whole, tmp_path):
    seen, start = [], None
    for step in range(1, len(whole) + 1):
        seen += fit(gateway, start=start, stop=1, callbacks=saver(tmp_path, EVERY_STEP)).seen
        start = tmp_path / f"{step}.ckpt"
    assert seen == whole


@pytest.mark.parametrize("by", ["max_steps", "stop"])
@pytest.mark.parametrize("steps", [2, 3, 11])
def test_a_stopped_epoch_goes_on(gateway, whole, tmp_path, by, steps):
    trainer = fit(gateway, callbacks=saver(tmp_path, AFTER_EPOCH), **{by: steps})
    trainer.save_checkpoint(tmp_path / "after_fit.ckpt")
    for name in (steps, "after_fit"):
        assert fit(gateway, start=tmp_path / f"{name}.ckpt").seen == whole[steps:], name


def test_a_step_that_was_under_way_is_taken_again(gateway, whole, tmp_path):
    fit(gateway, saves_inside=tmp_path)
    for step in range(8):
        assert fit(gateway, start=tmp_path / f"{step}.ckpt").seen == whole[step:], step


def test_a_short_loader_that_goes_round_beside_a_long_one(gateway, tmp_path):
    names = ("uneven", "short")
    seen = fit(gateway, names=names, callbacks=saver(tmp_path, EVERY_STEP)).seen
    for step in range(1, 8):
        assert fit(gateway, names=names, start=tmp_path / f"{step}.ckpt").seen == seen[step:], step


def test_the_ranks_are_the_trainers(gateway, whole, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    trainer = fit(gateway, max_epochs=1)
    assert trainer.seen == whole[:3] and _ranks.find_rank(None, None) == (1, 2)
    (callback,) = (each for each in trainer.callbacks if "Batchwell" in type(each).__name__)
    assert type(pickle.loads(pickle.dumps(callback))).__name__ == "BatchwellCallback"
