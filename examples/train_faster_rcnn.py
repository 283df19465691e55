"""Trains torchvision's Faster R-CNN, and writes its predictions as a COCO results file.

    DATA=/absolute/path/to/coco python examples/train_faster_rcnn.py examples/detection.yaml

See docs/detection.md.
"""

import argparse
import json
import statistics

import torch
from torchvision.models import get_model

from batchwell import detection
from batchwell.torch import DataLoader


def train(model, optimizer, loader):
    model.train()
    losses = []
    for batch in loader:
        # The model knows no crowds, and keeps label 0 for the background.
        objects = zip(batch["boxes"], batch["labels"], batch["iscrowd"], strict=True)
        targets = [{"boxes": box[~crowd], "labels": n[~crowd] + 1} for box, n, crowd in objects]
        loss = sum(model(batch["image"], targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return statistics.mean(losses)


@torch.no_grad()
def predict(model, loader):
    model.eval()
    for batch in loader:
        yield from detection.coco_results(model(batch["image"]), batch, loader.meta, first_label=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", help="a pipelines file, or a gateway's address")
    parser.add_argument("--model", default="fasterrcnn_resnet50_fpn")
    parser.add_argument("--model-args", type=json.loads, default={}, help="as JSON")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--results", default="results.json")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    size, device = arguments.size, "cuda" if torch.cuda.is_available() else "cpu"

    def open_loader(name, **settings):
        target, count = arguments.target, arguments.batch_size
        return DataLoader(target, name, count, options={"size": size}, device=device, **settings)

    with open_loader("train", drop_last=True) as loader:
        # With these sizes, the model does not resize the pictures again.
        settings = {"min_size": size, "max_size": size, **arguments.model_args}
        classes = len(loader.meta["classes"]) + 1
        model = get_model(arguments.model, num_classes=classes, **settings).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 2e-4, weight_decay=0.05)
        for epoch in range(arguments.epochs):
            print(f"epoch {epoch}: loss {train(model, optimizer, loader):.3f}")
    with open_loader("val", shuffle=False) as loader:
        detection.write_results(predict(model, loader), arguments.results)


if __name__ == "__main__":
    main()
