import numpy as np
import pytest

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.imaging.baseline import decoder
from batchwell_service.data.storage.disk import DiskStore
from batchwell_service.preview.panels import pictures
from tests.harness.batches import open_pipeline
from tests.harness.image_sets import jpeg, write_files
from tests.transforms.scenes import SOURCE

VIEWS = [
    {"size": 48, "crop_area": [0.4, 1]},
    {"count": 3, "size": 16, "crop_area": [0.05, 0.4], "transforms": [{"type": "grayscale"}]},
]
DINO = {"size": None, "crop": "random_resized", "hflip": True, "views": VIEWS}


@pytest.fixture(autouse=True)
def images(tmp_path):
    write_files(tmp_path, {f"images/{n}.jpg": jpeg(n, 160, 120) for n in range(4)})


def test_each_view_has_its_own_size_draws_and_transforms(batches_of, tmp_path):
    (batch,) = batches_of([], recipe=DINO)
    first, *small = batch["views"]
    assert "image" not in batch and first.shape == (4, 3, 48, 48)
    assert [each.shape for each in small] == [(4, 3, 16, 16)] * 3
    assert np.ptp(first, axis=1).any() and not np.ptp(small, axis=2).any()
    assert len({each.tobytes() for each in small}) == 3

    pipeline = open_pipeline(tmp_path / "pipelines.yaml", "it")
    meta = pipeline.meta(pipeline.default)
    assert meta["options"]["views"][1]["transforms"][0]["p"] == 1
    assert meta["shapes"] == {"views": [[3, 48, 48], *[[3, 16, 16]] * 3]}
    panels = pictures(batch, meta)[2].values()
    assert [each[..., ::-1].tolist() for each in panels] == [
        each[2].transpose(1, 2, 0).tolist() for each in batch["views"]
    ]


def test_a_view_is_the_picture_that_the_recipe_alone_would_give(batches_of):
    recipe = {"crop": "random_resized", "hflip": True, "mean": 0.5, "std": 0.2}
    alone, viewed = (
        batches_of([], recipe=recipe | each, normalize=True)[0] for each in ({}, {"views": [{}]})
    )
    assert np.array_equal(viewed["views"][0], alone["image"])


def test_all_views_come_from_one_read_and_one_decoding(batches_of, monkeypatch):
    batches_of([], recipe=DINO)
    calls, read, decode = [], DiskStore.read, decoder.decode_part
    monkeypatch.setattr(DiskStore, "read", lambda *given: calls.append("read") or read(*given))
    monkeypatch.setattr(
        decoder, "decode_part", lambda *given: calls.append("decode") or decode(*given)
    )
    batches_of([], recipe=DINO)
    assert calls == ["read", "decode"] * 4


def test_the_pipelines_transforms_draw_for_each_view(batches_of):
    (batch,) = batches_of([{"type": "noise", "sigma": 9}], recipe={"views": [{"count": 2}]})
    assert 8 < np.std(batch["views"][0].astype(float) - batch["views"][1]) < 14


def test_a_trainer_overrides_a_view_by_its_place(batches_of):
    options = {"views": {"1": {"size": 8, "count": 1}}, "transforms": {"grayscale": {"p": 0}}}
    _, small = batches_of([], recipe=DINO, options=options)[0]["views"]
    assert small.shape == (4, 3, 8, 8) and np.ptp(small, axis=1).any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe": {"size": None, "views": [{}]}}, r"views\[0\] needs a size"),
        ({"recipe": {"views": [{}, {"sise": 3}]}}, r"views\[1\]: unknown key 'sise'"),
        (
            {"recipe": {"views": [{"transforms": [{"type": "noise", "p": 2}]}]}},
            r"views\[0\]\.transforms\[0\]: p is 2",
        ),
        ({"recipe": DINO, "options": {"size": 8}}, "every view sets its own 'size'"),
        ({"recipe": DINO, "options": {"views": {"1": {"size": 8192}}}}, "lower a size or count"),
        ({"recipe": DINO, "entry": SOURCE}, "cannot follow several views"),
        ({"recipe": DINO, "options": {"views": VIEWS}}, "write 'views' like"),
        (
            {"recipe": DINO, "options": {"views": {"0": {"transforms": "os:abort"}}}},
            "cannot override 'transforms'",
        ),
    ],
)
def test_mistakes(batches_of, settings, message):
    with pytest.raises(InvalidInput, match=message):
        batches_of([], **settings)
