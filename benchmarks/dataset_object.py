"""One dataset object, in Batchwell's DataLoader and in torch's with the same arguments.

The two take turns of whole epochs, so the start and the end of each epoch's workers count.
"""

import argparse
import gc
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from batchwell.torch import DataLoader
from batchwell_service.base.machine import usable_cores
from benchmarks.measure import BATCH_SIZE, coco_folder
from tests.harness.processes import wait_until
from tests.harness.vision import import_torchvision


class Photos(torch.utils.data.Dataset):
    """As in torchvision's ImageNet example."""

    def __init__(self, coco: Path, length: int) -> None:
        steps = import_torchvision().transforms
        self._files, self._length = sorted((coco / "images").iterdir()), length
        self._transform = steps.Compose(
            [
                steps.RandomResizedCrop(224),
                steps.RandomHorizontalFlip(),
                steps.ToTensor(),
                steps.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self._files[index % len(self._files)]) as photo:
            return self._transform(photo.convert("RGB")), index % 10


def tensors(length: int, *shape: int) -> torch.utils.data.Dataset:
    distinct = torch.rand(min(length, 256), *shape)
    rows = torch.utils.data.TensorDataset(distinct, torch.arange(len(distinct)))
    return torch.utils.data.ConcatDataset([rows] * (length // len(distinct)))


def tiny(length: int) -> torch.utils.data.Dataset:
    return torch.utils.data.TensorDataset(torch.rand(length, 16), torch.arange(length))


# Each gives a dataset, and the arguments that differ from the usual ones.
WORKLOADS: dict[str, Callable[[Path], tuple[Any, dict[str, Any]]]] = {
    "photos": lambda coco: (Photos(coco, 1280), {}),
    "tiny": lambda _: (tiny(64_000), {}),
    "short-photos": lambda coco: (Photos(coco, 128), {}),
    "short-tiny": lambda _: (tiny(640), {}),
    "large": lambda _: (tensors(2560, 3, 224, 224), {}),
    "kept-short-tiny": lambda _: (tiny(640), {"persistent_workers": True}),
    "no-workers-tiny": lambda _: (tiny(64_000), {"num_workers": 0}),
}


def rate(loader: Any, seconds: float) -> float:
    gc.collect()  # if a full collection were nearly due, each of torch's workers would run it
    others = set(multiprocessing.active_children())
    started, samples = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        samples += sum(len(labels) for _, labels in loader)
    if not loader.persistent_workers:  # or their ending would fall into the other's turn
        wait_until(lambda: set(multiprocessing.active_children()) <= others, longest_pause=0.001)
    return samples / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--seconds", type=float, default=1, help="the least that a turn takes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", type=Path, help="a folder with images/")
    arguments = parser.parse_args()
    print("| workload | batches an epoch | torch, samples/s | Batchwell | ratio | its range |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        coco = coco_folder(Path(scratch), arguments.data)
        for name in arguments.only:
            dataset, own = WORKLOADS[name](coco)
            dataset[0]
            settings = {"shuffle": True, "num_workers": arguments.workers} | own
            kinds = torch.utils.data.DataLoader, DataLoader
            loaders = [kind(dataset, BATCH_SIZE, **settings) for kind in kinds]
            rates: list[list[float]] = [[], []]
            for number in range(arguments.rounds):
                for side in (number % 2, 1 - number % 2):
                    rates[side].append(rate(loaders[side], arguments.seconds))
            ratios = [ours / theirs for theirs, ours in zip(*rates, strict=True)]
            cells = [name, len(loaders[0]), *(f"{statistics.median(each):,.0f}" for each in rates)]
            cells += [
                f"**{statistics.median(ratios):.2f}**",
                f"{min(ratios):.2f}-{max(ratios):.2f}",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
