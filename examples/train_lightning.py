"""Trains a pose network with Lightning.

python examples/train_lightning.py grpc://127.0.0.1:50051 pose --devices 2
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pose_network import PoseNetwork, pose_loss

from batchwell.torch import DataLoader


class Poses(lightning.LightningDataModule):
    def __init__(self, target, pipeline, batch_size):
        super().__init__()
        self.training = DataLoader(target, pipeline, batch_size, pin_memory=True)
        # A real run names a pipeline of other photos here.
        self.validation = DataLoader(target, pipeline, batch_size, options={"augment": False})

    def train_dataloader(self):
        return self.training

    def val_dataloader(self):
        return self.validation


class PoseModule(lightning.LightningModule):
    def __init__(self, meta):
        super().__init__()
        self.network = PoseNetwork(meta)

    def training_step(self, batch):
        loss = pose_loss(self.network(batch["image"]), batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        # Repeats add no loss, so they must add no weight either.
        rows, valid = len(batch["valid"]), int(batch["valid"].sum())
        loss = pose_loss(self.network(batch["image"]), batch) * rows / max(valid, 1)
        self.log("validation_loss", loss, prog_bar=True, batch_size=valid, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 3e-3)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", help="a gateway's address, or a pipelines file")
    parser.add_argument("pipeline")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--save-every", type=int, default=5, help="steps")
    parser.add_argument("--checkpoints", default="checkpoints", help="a folder")
    parser.add_argument("--resume", help="a checkpoint")
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    poses = Poses(arguments.target, arguments.pipeline, arguments.batch_size)
    saver = ModelCheckpoint(
        arguments.checkpoints, every_n_train_steps=arguments.save_every, save_top_k=-1
    )
    trainer = lightning.Trainer(
        max_epochs=arguments.epochs, devices=arguments.devices, callbacks=[saver], logger=False
    )
    trainer.fit(PoseModule(poses.training.meta), poses, ckpt_path=arguments.resume)


if __name__ == "__main__":
    main()
