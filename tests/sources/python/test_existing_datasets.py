"""Datasets that were written for torch's DataLoader give the same bytes from any workers."""

import importlib.util

import numpy as np
import pytest
from PIL import Image

from batchwell import Loader
from tests.harness.batches import digests

TORCHVISION = """
    from tests.harness.vision import import_torchvision

    torchvision = import_torchvision()

    def Data(root):
        T = torchvision.transforms
        steps = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.4)]
        return torchvision.datasets.ImageFolder(root, T.Compose([*steps, T.ToTensor()]))
"""
OPENPOSE = """
    import runpy

    def Data(reference, coco):
        make = runpy.run_path(reference)["openpose_dataset"]
        return make(f"{coco}/annotations/person_keypoints.json", f"{coco}/images")
"""


def from_one_and_three_workers(file, fleet=None, rows=12):
    """Two epochs in file order, so that only the augmentation tells them apart."""
    runs = []
    for workers in (1, 3):
        target = fleet.gateway(file, workers=workers).grpc if fleet else file
        with Loader(target, "it", 2, shuffle=False, subset=rows, workers=workers) as loader:
            batches = [*loader, *loader]
        runs.append(digests(batches))
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == rows
    return batches[0]


def test_a_torchvision_dataset_with_random_transforms(project, preload):
    preload("torch")
    if not importlib.util.find_spec("torchvision"):
        pytest.skip("needs torchvision")
    project.write("mine.py", TORCHVISION)
    for number in range(12):
        folder = project.folder / "photos" / ("cat", "dog")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (40, 50, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    images, labels = from_one_and_three_workers(project.file({"paths": {"root": "photos"}}))
    assert (images.shape, images.dtype, labels.tolist()) == ((2, 3, 24, 24), np.float32, [0, 0])


def test_the_unchanged_openpose_original(project, fleet, data, reference):
    project.write("mine.py", OPENPOSE)
    paths = {"reference": str(data.parent / "reference/reference.py"), "coco": str(data / "coco")}
    batch = from_one_and_three_workers(project.file({"paths": paths}), fleet, rows=6)
    shapes = [(2, 3, 368, 368), (2, 38, 46, 46), (2, 19, 46, 46), (2, 46, 46)]
    assert [part.shape for part in batch] == shapes
