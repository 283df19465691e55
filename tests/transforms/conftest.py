import numpy as np
import pytest

from tests.harness.batches import undisturbed
from tests.harness.image_sets import image_entry
from tests.harness.toy import write_pipelines


@pytest.fixture
def batches_of(tmp_path):
    """Of the folder `images`, unless the entry names a source."""

    def make(transforms, size=4, recipe=(), entry=(), **settings):
        whole = image_entry("folder", "images", recipe) | dict(entry) | {"transforms": transforms}
        settings = {"normalize": False} | settings
        return list(undisturbed(write_pipelines(tmp_path, it=whole), "it", size, **settings))

    return make


@pytest.fixture
def flat_classes(tmp_path):
    """Eight pictures of one level each, 30 times their label."""
    from PIL import Image

    for label in range(8):
        (tmp_path / f"images/{label}").mkdir(parents=True)
        Image.fromarray(np.full((20, 20, 3), 30 * label, np.uint8)).save(
            tmp_path / f"images/{label}/a.png"
        )
    return tmp_path / "images"
