import numpy as np
import pytest

from batchwell.wire.errors import InvalidInput
from tests.harness.batches import coco_entry
from tests.transforms.scenes import SOURCE

MIX = {"type": "mixup_cutmix", "label_smoothing": 0}
LEVELS = 30 * np.arange(8)


@pytest.mark.parametrize("recipe", [{}, {"layout": "hwc"}, {"channel_order": "bgr"}])
@pytest.mark.parametrize("only", ["mixup_alpha", "cutmix_alpha"])
def test_soft_labels_match_the_pixels(batches_of, flat_classes, only, recipe):
    entry = MIX | {"mixup_alpha": 0, "cutmix_alpha": 0} | {only: 1}
    batches = batches_of([entry], 4, recipe, epochs=6)
    for batch in batches:
        soft, images = batch["soft_label"], batch["image"]
        assert (soft.dtype, soft.shape) == (np.float32, (4, 8))
        assert batch["label"].tolist() == batch["index"].tolist()
        np.testing.assert_allclose(soft.sum(axis=1), 1, atol=1e-6)
        np.testing.assert_allclose(images.mean(axis=(1, 2, 3)), soft @ LEVELS, atol=0.501)
        assert only == "mixup_alpha" or np.isin(images, LEVELS).all()
    assert len({float(batch["soft_label"].max()) for batch in batches}) > 8


def test_rows_that_are_not_valid_mix_into_no_valid_row(batches_of, flat_classes):
    (flat_classes / "2/a.png").write_bytes(b"broken")
    for batch in batches_of([MIX], 8, epochs=8):
        valid, soft = batch["valid"], batch["soft_label"]
        partners = batch["label"][valid][::-1]
        assert valid.sum() == 7 and soft[~valid].max() == 1
        for line, own, other in zip(soft[valid], batch["label"][valid], partners, strict=True):
            assert set(np.flatnonzero(line)) <= {own, other}
        np.testing.assert_allclose(batch["image"].mean(axis=(1, 2, 3)), soft @ LEVELS, atol=0.501)


def test_turned_off_it_still_smooths_and_validation_gets_plain_labels(batches_of, flat_classes):
    entries = [{"type": "mixup_cutmix", "label_smoothing": 0.2}]
    (batch,) = batches_of(entries, 8, options={"transforms": {"mixup_cutmix": {"p": 0}}})
    np.testing.assert_allclose(batch["soft_label"], 0.025 + 0.8 * np.eye(8)[batch["label"]])
    assert batch["image"][:, 0, 0, 0].tolist() == LEVELS[batch["label"]].tolist()
    assert "soft_label" not in batches_of(entries, 8, options={"augment": False})[0]


@pytest.mark.parametrize(
    ("transforms", "settings", "message"),
    [
        ([MIX, {"type": "vflip"}], {}, r"transforms\[0\]: .*put it last"),
        (
            [{"type": "one_of", "transforms": [MIX]}],
            {},
            r"transforms\[0\]\.transforms\[0\]: .*last",
        ),
        ([MIX], {"recipe": {"size": None}}, "all of one size"),
        ([MIX], {"recipe": {"views": [{}]}}, "one picture a sample"),
        ([MIX], {"entry": SOURCE}, "cannot mix other, mask"),
        ([MIX], {"entry": {"source": {"type": "folder", "path": "images/0"}}}, "set 'classes'"),
        ([MIX | {"classes": 7}], {}, "from 0 to 6, and 7/a.png has 7"),
    ],
)
def test_what_cannot_be_mixed_is_refused(batches_of, flat_classes, transforms, settings, message):
    with pytest.raises(InvalidInput, match=message):
        batches_of(transforms, **settings)


def test_a_source_without_labels_is_not_trained_as_class_0(batches_of, figures):
    entry = coco_entry(figures, type="image", size=16)
    with pytest.raises(InvalidInput, match=r"needs a label .* has None"):
        batches_of([MIX | {"classes": 3}], entry=entry)
