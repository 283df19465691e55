"""Trains a timm model with RandAugment, erasing, MixUp and CutMix, all made by the workers.

    DATA=/absolute/path/to/imagenet python examples/train_timm.py examples/timm.yaml

The pictures start at 70% of their size, and the last epoch is not mixed. See docs/transforms.md.
"""

import argparse
import statistics

import timm
import torch
from torch.nn.functional import cross_entropy

from batchwell.torch import DataLoader


def options_for(epoch, arguments):
    is_early, is_last = epoch < arguments.epochs // 2, epoch == arguments.epochs - 1
    return {
        "size": round(0.7 * arguments.size) if is_early else arguments.size,
        "transforms": {"mixup_cutmix": {"p": 0 if is_last else 1}},
    }


def train(model, optimizer, loader):
    model.train()
    losses = []
    for batch in loader:
        loss = cross_entropy(model(batch["image"]), batch["soft_label"], reduction="none")
        loss = (loss * batch["valid"]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return statistics.mean(losses)


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    hits = [(model(it["image"]).argmax(1) == it["label"])[it["valid"]] for it in loader]
    return torch.cat(hits).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", help="a pipelines file, or a gateway's address")
    parser.add_argument("--model", default="resnet18", help="one that takes pictures of any size")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def open_loader(name, options, **settings):
        target, size = arguments.target, arguments.batch_size
        return DataLoader(target, name, size, options=options, device=device, **settings)

    evaluation = {"size": arguments.size, "resize": round(arguments.size / 0.875)}
    with open_loader("val", evaluation, shuffle=False) as validation:
        classes = validation.meta["classes"]
        model = timm.create_model(arguments.model, num_classes=len(classes)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05)
        for epoch in range(arguments.epochs):
            with open_loader("train", options_for(epoch, arguments), drop_last=True) as loader:
                if loader.meta["classes"] != classes:
                    raise SystemExit("train/ and val/ must have the same class folders")
                loader.set_epoch(epoch)
                loss = train(model, optimizer, loader)
            print(f"epoch {epoch}: loss {loss:.3f}, accuracy {accuracy(model, validation):.3f}")


if __name__ == "__main__":
    main()
