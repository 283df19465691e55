"""The image recipes beside the loaders that they replace."""

import types

import numpy as np
import pytest

from batchwell_service.recipes.buckets.layout import Layout
from batchwell_service.recipes.buckets.options import BucketsOptions
from tests.harness.batches import coco_entry
from tests.harness.pictures import Stream, folder_entry, psnr
from tests.harness.vision import import_torchvision

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Batches(list):
    batch_size = 1


@pytest.fixture(scope="module")
def torchvision(reference):
    return import_torchvision()


@pytest.mark.parametrize("kind", ["folder", "lmdb"])
def test_ffhq_within_a_millionth(data, reference, torchvision, tmp_path, kind):
    path = data / "lmdb/gfpgan" / {"folder": "gt", "lmdb": "ffhq_gt.lmdb"}[kind]
    backend = {"type": "disk" if kind == "folder" else kind}
    options = {"dataroot_gt": str(path), "mean": MEAN, "std": STD, "use_hflip": False}
    theirs = reference.ffhq().FFHQDataset({"io_backend": backend, **options})[0]
    entry = folder_entry("image", path, mean=MEAN, std=STD, hflip=True)
    entry["source"]["type"] = kind
    flips = set()
    for batch in Stream(tmp_path, entry).batches(epochs=6, subset_first=1):
        errors = [np.abs(batch["image"][0][..., ::d] - theirs["gt"].numpy()).max() for d in (1, -1)]
        assert min(errors) <= 1e-6
        assert theirs["gt_path"].endswith(batch["path"][0])
        flips.add(np.argmin(errors))
    assert flips == {0, 1}


def test_style_transfer_at_45_db_on_every_photo(data, reference, torchvision, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/photos").symlink_to(data / "coco/images")
    config = {"image_size": 256, "subset_size": None, "batch_size": 4}
    theirs = reference.style_transfer().Train_DataLoader(
        {"dataset_path": tmp_path / "images", **config}
    )
    ours = Stream(tmp_path, folder_entry("image", size=256, mean=MEAN, std=STD))
    scale, found = 255 * np.array(STD)[:, None, None], []
    for batch, (images, labels) in zip(ours.batches(4, drop_last=True), theirs, strict=True):
        assert batch["label"].tolist() == labels.tolist()
        found += map(psnr, batch["image"] * scale, images.numpy() * scale)
    print(f"least PSNR: {min(found):.1f} dB")
    assert len(found) == 180 and min(found) >= 45


def test_openpose_validation_stream_is_identical(data, reference, tmp_path):
    coco = data / "coco"
    theirs = reference.openpose_dataset(
        coco / "annotations/person_keypoints.json", coco / "images", tmp_path, mode="val"
    )
    options = {"type": "image", "only_annotated": True, "layout": "hwc", "channel_order": "bgr"}
    ours = Stream(tmp_path, coco_entry(coco, **options)).batches()
    assert len(ours) == len(theirs) == 174
    for number, batch in enumerate(ours):
        image, image_id = theirs[number]
        assert batch["image_id"].tolist() == image_id.tolist()
        assert np.array_equal(batch["image"][0], image)


@pytest.mark.parametrize(
    "options",
    [
        {"density": [384 * 384]},
        {"density": [512**2, 256**2, 1024**2], "factor": 64},
        {"density": [300**2, 400**2], "ratios": [1, 0.5, 1.5, 1 / 49 * 7], "factor": 1},
        {"density": [256**2], "ratios": [0.75, 1.25], "reverse_list": False},
    ],
)
def test_bucketeer_has_the_same_sizes_and_makes_the_same_choice(reference, torchvision, options):
    options_as_ours = BucketsOptions.parse(options, "test")
    theirs = reference.bucketeer().Bucketeer(Batches(), **options)
    sizes = np.random.default_rng(0).integers(1, 40, (3000, 2)) * 32  # many ties
    layout = Layout(sizes, options_as_ours)
    assert set(map(tuple, layout.shapes.tolist())) == set(theirs.buckets)
    pictures = (types.SimpleNamespace(size=size.__getitem__) for size in sizes.tolist())
    chosen = [list(theirs.get_closest_size(picture)) for picture in pictures]
    assert layout.shapes[layout.buckets].tolist() == chosen


@pytest.mark.parametrize(("interpolation", "least"), [("bilinear", 45), ("nearest", 100)])
def test_bucketeer_has_the_same_pixels(
    data, reference, torchvision, tmp_path, interpolation, least
):
    folder = data / "coco/images"
    options = {"density": [384 * 384], "crop": "center", "interpolation": interpolation}
    ours = Stream(tmp_path, folder_entry("buckets", folder, **options))
    bucketeer = reference.bucketeer().Bucketeer
    for batch in ours.batches(subset_rows=list(range(0, 180, 4))):
        photo = torchvision.datasets.folder.pil_loader(folder / batch["path"][0])
        loader = Batches([[{"images": torchvision.transforms.functional.to_tensor(photo)}]])
        is_nearest = interpolation == "nearest"
        theirs = bucketeer(loader, [384 * 384], crop_mode="center", interpolate_nearest=is_nearest)
        assert psnr(batch["image"] * 255, next(theirs)["images"].numpy() * 255) >= least
