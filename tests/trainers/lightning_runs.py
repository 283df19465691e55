"""Fits on two devices, then resumes from each checkpoint. Writes what each rank was given."""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from batchwell.torch import DataLoader

# The trainer's arguments, and when it saves. An epoch has four steps.
EVERY_STEP, AFTER_VALIDATION = {"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}
SCENARIOS = {
    "steps": ({}, EVERY_STEP),
    "epochs": ({}, {}),
    "validations": ({"val_check_interval": 2}, AFTER_VALIDATION),
    "limited steps": ({"limit_train_batches": 2}, EVERY_STEP),
    "limited epochs": ({"limit_train_batches": 2}, {}),
    "limited validations": ({"limit_train_batches": 2}, AFTER_VALIDATION),
}


class Witness(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = {"training": [], "sanity": [], "validation": []}

    def note(self, stage, info):
        self.seen[stage].append([self.current_epoch, info.epoch, info.step, info.index.tolist()])

    def training_step(self, batch):
        self.note("training", batch[1])
        return (self.weight * batch[0]["image"].mean()).sum()

    def validation_step(self, batch):
        self.note("sanity" if self.trainer.sanity_checking else "validation", batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(target, arguments, saver=None, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=3,
        callbacks=saver,
        enable_checkpointing=bool(saver),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    )
    witness = Witness()
    with (
        DataLoader(target, "toy", 3, with_info=True) as training,
        DataLoader(target, "toy", 3, with_info=True, seed=1) as validation,
    ):
        trainer.fit(witness, training, validation, ckpt_path=checkpoint)
    return witness.seen


if __name__ == "__main__":
    results = {}
    with DataLoader(sys.argv[1], "toy", 3) as early:  # the second process runs this line too
        assert len(early) == len(list(early)) == 8
    for name, (arguments, when) in SCENARIOS.items():
        saver = ModelCheckpoint(
            name, "{step}", auto_insert_metric_name=False, save_top_k=-1, **when
        )
        results[name] = {"0": fit(sys.argv[1], arguments, saver)}
        for path in sorted(Path(name).iterdir()):
            results[name][path.stem] = fit(sys.argv[1], arguments, checkpoint=path)
    Path(f"rank_{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
