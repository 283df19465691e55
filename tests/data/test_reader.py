import io
import warnings

import pytest
from PIL import Image

from batchwell_service.data.imaging.decode import decode_image
from tests.harness.batches import open_pipeline
from tests.harness.image_sets import image_entry, pixels_of, png, write_files
from tests.harness.toy import write_pipelines


def test_each_pipeline_has_its_own_clock(tmp_path):
    write_files(tmp_path, {"images/0.png": png()})
    file = write_pipelines(tmp_path, it=image_entry("folder", "images"))
    reading, idle = (open_pipeline(file, "it") for _ in range(2))
    pixels_of(reading.source, 0)
    assert "decode" in reading.reader.seconds() and "decode" not in idle.reader.seconds()


def test_pillows_warnings_are_silenced_only_while_batchwell_decodes(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with warnings.catch_warnings():
        warnings.simplefilter("error", append=True)
        assert decode_image(png()).pixels.shape == (32, 48, 3)
        with pytest.raises(Image.DecompressionBombWarning):
            Image.open(io.BytesIO(png()))
