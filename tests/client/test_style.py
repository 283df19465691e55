import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from batchwell import style
from batchwell.wire.errors import InvalidInput
from tests.data.imaging.odd_files import raw_png, raw_tiff
from tests.harness.pictures import folder_entry, texture, write_photos
from tests.harness.processes import ROOT, environment
from tests.harness.toy import write_pipelines
from tests.harness.vision import import_torchvision


@pytest.fixture(scope="module")
def original(reference):
    import_torchvision()
    return reference.style_transfer()


@pytest.fixture
def photo(tmp_path):
    return write_photos(tmp_path, [(30, 47)]) / "000.png"


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [None, 20, (16, 24)])
def test_load_image_agrees_with_the_original(original, photo, size):
    ours, theirs = style.load_image(photo, size, 2), original.process_img(photo, 2, size)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_the_arithmetic_agrees_with_the_original_but_for_its_faults(original, capsys):
    features = noise(2, 3, 6, 7)
    for normalize in (True, False):
        theirs = original.gram_matrix(features, normalize)
        torch.testing.assert_close(style.gram_matrix(features, normalize), theirs)
    # Where pixels are positive and fall to the right, its misplaced bracket does no harm.
    falling = features.abs().sort(descending=True).values
    theirs = original.total_variation_loss(falling)
    torch.testing.assert_close(style.total_variation(falling), theirs)
    truncated = original.post_process_img(features[0].numpy())
    assert set(np.unique(style.to_uint8(features[0]) - truncated)) == {0, 1}
    model = torch.nn.Linear(999, 123)
    original.print_parameters(model)
    assert f"{style.count_parameters(model) / 1e6:.3f} M" in capsys.readouterr().out


def test_total_variation_counts_both_directions_alike():
    image = torch.tensor([[0.0, 1], [3, -2]]).expand(2, 1, 2, 2)
    assert style.total_variation(image) == style.total_variation(image.mT) == 1 + 5 + 3 + 3
    assert style.total_variation(torch.full((1, 3, 4, 4), -1.0)) == 0


def test_gram_matrix_takes_any_strides_and_float16():
    features = noise(1, 4, 5, 6)
    torch.testing.assert_close(style.gram_matrix(features.mT), style.gram_matrix(features))
    assert (style.gram_matrix(torch.full((1, 2, 64, 64), 10.0).half()) - 50).abs().max() < 0.2


def test_loading_and_saving_loses_no_level(photo, tmp_path):
    image = style.load_image(photo, batch_size=2).requires_grad_()
    assert np.array_equal(style.to_uint8(image[0].detach().numpy()), texture((30, 47)))
    style.save_image(image, tmp_path / "new/both.png")
    assert np.array_equal(Image.open(tmp_path / "new/both.png"), np.hstack([texture((30, 47))] * 2))


@pytest.mark.parametrize(
    ("picture", "name", "colour"),
    [
        (Image.new("RGBA", (4, 2), (255, 0, 0, 0)), "a.png", [255, 255, 255]),
        (Image.new("L", (4, 2), 70), "a.png", [70, 70, 70]),
        (Image.new("I;16", (4, 2), 100 * 257), "a.png", [100, 100, 100]),
        (Image.new("RGB", (4, 2), (255, 0, 0)).convert("P"), "a.gif", [255, 0, 0]),
        (Image.new("CMYK", (4, 2), (255, 0, 0, 0)), "a.tiff", [0, 255, 255]),
    ],
)
def test_other_kinds_of_file_load_as_rgb(tmp_path, picture, name, colour):
    picture.save(tmp_path / name)
    assert style.to_uint8(style.load_image(tmp_path / name)).tolist() == [[[colour] * 4] * 2]


def test_a_photo_stored_sideways_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (96, 64)).save(tmp_path / "a.jpg", exif=exif)
    assert style.load_image(tmp_path / "a.jpg", 32).shape == (1, 3, 48, 32)


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
def test_show_image_draws_the_pixels(photo, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    pyplot = pytest.importorskip("matplotlib.pyplot")
    style.show_image(style.load_image(photo))
    assert np.array_equal(pyplot.gca().images[0].get_array(), texture((30, 47)))
    pyplot.close()


def test_bad_input_is_named(photo, tmp_path):
    (tmp_path / "text.jpg").write_text("no picture")
    calls = {
        "gone.png": lambda: style.load_image(tmp_path / "gone.png"),
        "text.jpg": lambda: style.load_image(tmp_path / "text.jpg"),
        "size is -1": lambda: style.load_image(photo, -1),
        r"give \(B, C, H, W\)": lambda: style.gram_matrix(noise(3, 4, 4)),
        "give normalised floats": lambda: style.to_uint8(np.zeros((3, 4, 4), np.uint8)),
        "cannot write": lambda: style.save_image(noise(3, 4, 4), tmp_path / "a.unknown"),
    }
    for message, call in calls.items():
        with pytest.raises(InvalidInput, match=message):
            call()


def test_the_example_learns_from_the_stream(tmp_path, preload):
    preload("torch")
    write_photos(tmp_path / "images", [(40, 50)] * 8)
    stripes = np.zeros((32, 32, 3), np.uint8)
    stripes[::2] = (255, 200, 0)
    Image.fromarray(stripes).save(tmp_path / "painting.png")
    entry = folder_entry("image", size=32, mean=style.IMAGENET_MEAN, std=style.IMAGENET_STD)
    file = write_pipelines(tmp_path, photos=entry)
    script = ROOT / "examples/train_style.py"
    run = subprocess.run(
        [sys.executable, script, file, "photos", "painting.png", "--steps=100"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=environment(OMP_NUM_THREADS="1"),
    )
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]
    assert losses[-1] < losses[0] / 2
    assert Image.open(tmp_path / "stylized.png").size == (4 * 32, 2 * 32)


@pytest.mark.parametrize(
    ("values", "in_planes", "reason"),
    [
        (np.full((8, 8, 1), 200, "f4"), False, "nothing says which value is white"),
        (np.full((8, 8, 3), 9000, "u2"), True, "misreads"),
        (np.full((8, 8, 1), -9, "i2"), False, "misreads"),
    ],
)
def test_samples_that_would_be_misread_are_refused(tmp_path, values, in_planes, reason):
    (tmp_path / "odd.tif").write_bytes(raw_tiff(values, in_planes))
    with pytest.raises(InvalidInput, match=reason):
        style.load_image(tmp_path / "odd.tif")


@pytest.mark.parametrize(
    ("is_interlaced", "widths"), [(False, [4, 4, 4, 4]), (True, [1, 1, 2, 2, 2, 4, 4])]
)
def test_a_png_that_lacks_rows_is_refused(tmp_path, is_interlaced, widths):
    rows, file = [[200] * 3 * width for width in widths], tmp_path / "a.png"
    file.write_bytes(raw_png(4, 4, rows, is_interlaced=is_interlaced))
    assert (style.to_uint8(style.load_image(file)) == 200).all()
    file.write_bytes(raw_png(4, 4, rows[:-1], is_interlaced=is_interlaced))
    with pytest.raises(InvalidInput, match=r"a\.png.*cut short"):
        style.load_image(file)
