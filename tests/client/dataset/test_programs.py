"""Datasets that were written for torch's DataLoader give its batches, with randomness off."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from batchwell.torch import DataLoader
from tests.client.dataset.sets import assert_same
from tests.harness.vision import import_torchvision

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Ten of several sizes, in two class folders, with a COCO file of their objects."""
    import_torchvision()
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    images, annotations = [], []
    for number in range(10):
        name, height, width = (
            f"{('cat', 'dog')[number % 2]}/{number}.jpg",
            80 + number,
            120 - number,
        )
        (root / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(
            root / "train" / name
        )
        images.append({"id": number, "file_name": name, "height": height, "width": width})
        for x in range(5, 15 + 10 * (number % 3), 10):
            shape = {"bbox": [x, 9, 30, 40], "segmentation": [[x, 9, x + 30, 9, x + 30, 49]]}
            own = {"id": len(annotations), "image_id": number, "category_id": 1, "iscrowd": 0}
            annotations.append(shape | own)
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "it"}]}
    (root / "objects.json").write_text(json.dumps(coco))
    return root


def two_epochs(kind, dataset, workers=2, **arguments):
    torch.manual_seed(0)
    np.random.seed(workers)  # these have no say
    loader = kind(dataset, batch_size=4, shuffle=True, num_workers=workers, **arguments)
    return [*loader, *loader]


def beside_torch(dataset, **arguments):
    batches = two_epochs(DataLoader, dataset, **arguments)
    assert len(batches) == 6
    assert_same(batches, two_epochs(torch.utils.data.DataLoader, dataset, **arguments))
    return batches


def for_any_workers(dataset, **arguments):
    runs = [two_epochs(DataLoader, dataset, workers, **arguments) for workers in (0, 1, 3)]
    assert_same(runs[1:], runs[:1] * 2)


def test_timms_image_dataset(photos):
    from timm.data import ImageDataset, create_transform

    dataset = ImageDataset(str(photos / "train"), transform=create_transform(64))
    images, labels = beside_torch(dataset)[0]
    assert (images.shape, labels.dtype) == ((4, 3, 64, 64), torch.int64)
    dataset.transform = create_transform(64, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5)
    for_any_workers(dataset)


def test_timms_own_create_loader_with_its_import_changed(photos, monkeypatch):
    from timm.data import ImageDataset, create_loader

    def batches():
        dataset, cpu = ImageDataset(str(photos / "train")), torch.device("cpu")
        loader = create_loader(dataset, (3, 64, 64), 4, num_workers=2, device=cpu)
        return type(loader.loader), [*loader, *loader]

    _, expected = batches()
    with monkeypatch.context() as patch:
        patch.setattr(torch.utils.data, "DataLoader", DataLoader)
        kind, ours = batches()
    assert kind is DataLoader
    assert_same(ours, expected)


def test_coco_detection_with_v2_transforms(photos):
    from torchvision import datasets, tv_tensors
    from torchvision.transforms import v2

    def objects(*steps):
        transforms = v2.Compose([v2.ToImage(), *steps, v2.ToDtype(torch.float32, scale=True)])
        plain = datasets.CocoDetection(
            photos / "train", photos / "objects.json", transforms=transforms
        )
        return datasets.wrap_dataset_for_transforms_v2(plain, ("boxes", "labels", "masks"))

    paired = {"collate_fn": lambda samples: tuple(zip(*samples, strict=True))}
    images, targets = beside_torch(objects(v2.Resize(96)), **paired)[0]
    _, flipped = v2.RandomHorizontalFlip(1)(images[0], targets[0])
    assert isinstance(boxes := targets[0]["boxes"], tv_tensors.BoundingBoxes)
    assert torch.allclose(flipped["boxes"][:, 0].float(), images[0].shape[-1] - boxes[:, 2].float())
    for_any_workers(objects(v2.RandomZoomOut(), v2.RandomHorizontalFlip()), **paired)


@pytest.fixture
def hugging_face(photos, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    files = sorted(map(str, photos.glob("train/*/*.jpg")))
    made = datasets.Dataset.from_dict({"image": files, "label": [0] * 5 + [1] * 5})
    made.cast_column("image", datasets.Image()).save_to_disk(tmp_path / "set")
    return datasets.load_from_disk(tmp_path / "set")


def test_a_hugging_face_image_set(hugging_face):
    from torchvision.transforms import v2

    def with_pixels(crop):
        steps = v2.Compose([crop, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
        return hugging_face.with_transform(
            lambda rows: {"pixel_values": list(map(steps, rows["image"])), "label": rows["label"]}
        )

    assert beside_torch(with_pixels(v2.CenterCrop(64)))[0]["pixel_values"].shape == (4, 3, 64, 64)
    beside_torch(hugging_face.with_format("torch"), collate_fn=list)
    for_any_workers(with_pixels(v2.RandomResizedCrop(64)))


TOKENS = """
    import tokenizers, transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "a": 1}, "[PAD]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")

    def Data():
        return ["a " * count for count in range(1, 11)]

    def collate(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")
"""


def test_a_tokenizers_batch_encoding_also_through_the_wire(project, photos):
    project.write("mine.py", TOKENS)
    file = project.file({"collate": "mine:collate"})
    with DataLoader(file, "it", 4, shuffle=False, workers=1) as loader:
        first = loader.peek()
    import mine

    assert_same(first, mine.collate(mine.Data()[:4]))
    assert beside_torch(mine.Data(), collate_fn=mine.collate)[0].word_ids(0)[0] == 0
