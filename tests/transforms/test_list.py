"""The entries of `transforms`, with `grayscale` as the built-in one."""

import numpy as np
import pytest
from PIL import Image

from batchwell import Loader
from batchwell.wire.batch import Packed
from batchwell.wire.errors import InvalidInput
from batchwell_service.data import kinds
from batchwell_service.data.collation import collate
from batchwell_service.data.draws import sample_rng
from tests.harness.batches import coco_entry, open_pipeline, undisturbed
from tests.harness.captions import precomp_entry, some_captions, write_precomp
from tests.harness.image_sets import image_entry, png, write_files
from tests.harness.toy import write_pipelines


def images(folder, transforms, count=1, **recipe):
    write_files(folder, {"images/0.png": png()})
    entry = image_entry("folder", "images", recipe, repeats=count) | {"transforms": transforms}
    (batch,) = undisturbed(write_pipelines(folder, it=entry), "it", count, normalize=False)
    return batch["image"]


def grey_share(batch):
    return (batch[:, 0] == batch[:, 1]).all(axis=(1, 2)).mean()


@pytest.mark.parametrize("recipe", [{}, {"channel_order": "bgr"}, {"layout": "hwc"}])
def test_grayscale_weighs_the_channels_as_pillow_does(tmp_path, recipe):
    expected = Image.fromarray(images(tmp_path, [], layout="hwc")[0]).convert("L")
    grey = images(tmp_path, [{"type": "grayscale"}], **recipe)[0].astype(int)
    planes = grey.transpose(2, 0, 1) if "layout" in recipe else grey
    assert planes.shape == (3, 16, 16) and np.abs(planes - np.asarray(expected)).max() <= 1


def test_p_is_the_share_of_samples_and_when_decides_under_augment_false(tmp_path):
    assert 0.2 < grey_share(images(tmp_path, [{"type": "grayscale", "p": 0.3}], 300)) < 0.4
    assert grey_share(images(tmp_path, [{"type": "grayscale"}], augment=False)) == 0
    always = [{"type": "grayscale", "when": "always"}]
    assert grey_share(images(tmp_path, always, augment=False)) == 1
    nested = [{"type": "one_of", "when": "always", "transforms": [{"type": "grayscale"}]}]
    assert grey_share(images(tmp_path, nested, augment=False)) == 1


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"type": "greyscale"}, r"transforms\[1\]: unknown type .*did you mean 'grayscale'"),
        ({"type": "grayscale", "p": 2}, r"transforms\[1\]: p is 2"),
        ({"p": 1}, r"transforms\[1\]: 'function' is missing"),
    ],
)
def test_a_wrong_entry_is_named_by_its_place(tmp_path, entry, message):
    with pytest.raises(InvalidInput, match=message):
        images(tmp_path, [{"type": "grayscale"}, entry])


def test_a_transform_of_pictures_refuses_a_recipe_without_one(tmp_path):
    write_precomp(tmp_path, some_captions(4), 4)
    file = write_pipelines(tmp_path, it=precomp_entry() | {"transforms": [{"type": "grayscale"}]})
    with pytest.raises(InvalidInput, match=r"transforms\[0\] \(grayscale\): it needs a recipe"):
        open_pipeline(file, "it")


def test_transformed_samples_are_still_compressed(tmp_path, figures):
    entry = coco_entry(figures) | {"transforms": [{"type": "grayscale"}]}
    maker = open_pipeline(write_pipelines(tmp_path, it=entry), "it").default.maker
    sample = maker.packed(maker.sample(0, sample_rng(0, 0, 0)))
    assert all(isinstance(sample[key], Packed) for key in ("image", "pafs", "heatmaps"))


def test_a_list_in_the_place_of_a_recipes_array_is_stacked_all_the_same():
    samples, fields = [{"it": [[1.0, 2.0, 2.0]]}] * 2, {"it": kinds.Keypoints(shape=(1, 3))}
    assert collate(samples, fields, np.ones(2, bool), ())["it"].shape == (2, 1, 3)


def test_one_of_runs_exactly_one_of_its_entries(tmp_path):
    entries = [{"type": "grayscale"}, {"type": "solarize", "threshold": 0}, {"type": "vflip"}]
    alone = [images(tmp_path, [each])[0].tobytes() for each in entries]
    chosen = images(tmp_path, [{"type": "one_of", "transforms": entries}], 300)
    counts = np.bincount([alone.index(each.tobytes()) for each in chosen])
    assert len(counts) == 3 and counts.min() > 75


def test_a_trainer_overrides_numbers_by_type_or_by_place(tmp_path):
    write_files(tmp_path, {"images/0.png": png()})
    entries = [{"type": "solarize"}, {"type": "noise", "sigma": 0}]
    file = write_pipelines(tmp_path, it=image_entry("folder", "images") | {"transforms": entries})
    pipeline, values = open_pipeline(file, "it"), {"threshold": 0}
    keys = ("solarize", "0", "transforms[0]")
    variants = [pipeline.variant({"transforms": {key: values}}) for key in keys]
    assert len({(each.overrides, each.output_fingerprint) for each in variants}) == 1
    assert variants[0].output_fingerprint != pipeline.default.output_fingerprint
    assert variants[0].plan_fingerprint == pipeline.default.plan_fingerprint
    assert pipeline.meta(variants[0])["transforms"][0]["threshold"] == [0, 0]
    expected = 255 - images(tmp_path / "plain", [], size=8)
    with Loader(
        file, "it", 1, normalize=False, options={"size": 8, "transforms": {0: values}}
    ) as loader:
        assert np.array_equal(loader.peek()["image"], expected)
    for wrong, message in [
        ({"solarise": {}}, "did you mean 'solarize'"),
        ({"1": {"sigma": -1}}, r"transforms\[1\]: sigma is -1, but it should lie from 0 to 255"),
        ({"0": {"when": "always"}}, "cannot override 'when'"),
        ([{"type": "vflip"}], "write 'transforms' like"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            pipeline.variant({"transforms": wrong})
