"""Scripts for torch's DataLoader with the import changed. Writes what each rank was given."""

import json
import sys
from pathlib import Path

import torch

import batchwell.torch
from tests.client.dataset.sets import Noisy

KINDS = {"theirs": torch.utils.data.DataLoader, "ours": batchwell.torch.DataLoader}


def fit(kind, saves=False, checkpoint=None, length=16, **arguments):
    import lightning

    class Witness(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def train_dataloader(self):
            return shared or kind(Noisy(length), 2, shuffle=True, num_workers=1)

        def training_step(self, batch, number):
            self.seen.append([self.current_epoch, number, batch[0].tolist(), batch[1].tolist()])
            trainer.should_stop = len(self.seen) == stop
            return self.weight.sum()

        def configure_optimizers(self):
            assert not estimates or trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    estimates, stop = arguments.pop("estimates", False), arguments.pop("stop", None)
    shared = "val_check_interval" in arguments and kind(Noisy(length), 2, shuffle=True)
    if shared:
        Witness.val_dataloader, Witness.validation_step = Witness.train_dataloader, lambda *_: None
    lightning.seed_everything(1, workers=True, verbose=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(
            filename="{step}", auto_insert_metric_name=False, save_top_k=-1, **saves
        )
        if saves
        else None,
        enable_checkpointing=bool(saves),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    )
    trainer.fit(witness := Witness(), ckpt_path=checkpoint)
    return witness.seen


def under_lightning():
    saves = {"dirpath": "saved", "every_n_train_steps": 1}
    return {
        "theirs": fit(KINDS["theirs"], devices=2),
        "ours": fit(KINDS["ours"], saves, devices=2),
        "resumed": {
            step: fit(KINDS["ours"], checkpoint=f"saved/{step}.ckpt", devices=2) for step in (4, 6)
        },
    }


def under_accelerate():
    import accelerate

    accelerator, results = accelerate.Accelerator(), {}

    def prepared(kind, seed):
        torch.manual_seed(seed)
        return accelerator.prepare(kind(Noisy(15), 2, shuffle=True, num_workers=1))

    def steps(loader, first_epoch):
        for epoch in range(first_epoch, 3):
            for number, (rows, draws) in enumerate(loader):
                scored = accelerator.gather_for_metrics(rows).tolist()
                yield [epoch, number, rows.tolist(), draws.tolist(), scored]

    results["theirs"] = list(steps(prepared(KINDS["theirs"], 0), 0))
    loader, results["ours"], states = prepared(KINDS["ours"], 0), [], [None]
    for step in steps(loader, 0):
        results["ours"].append(step)
        states.append(loader.state_dict())
    assert loader.stats()["batches"] == 12
    results["resumed"] = {}
    for done in (4, 6):
        loader = prepared(KINDS["ours"], 5)
        loader.load_state_dict(states[done])
        results["resumed"][done] = list(steps(loader, loader.epoch))
    return results


if __name__ == "__main__":
    results = globals()[f"under_{sys.argv[1]}"]()
    Path(f"rank_{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
