import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.harness.processes import ROOT, environment

RUN = """
import runpy, sys
from tests.harness.vision import import_torchvision
import_torchvision()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_the_example_learns_stripes_through_all_its_augmentation(tmp_path):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:64, :64]
    for split, count in (("train", 160), ("val", 16)):
        for name, places in (("across", y), ("down", x)):
            (folder := tmp_path / split / name).mkdir(parents=True)
            for number in range(count):
                colors = np.array([rng.integers(0, 90, 3), rng.integers(160, 256, 3)], np.uint8)
                Image.fromarray(colors[places // rng.integers(3, 8) % 2]).save(
                    folder / f"{number}.png"
                )
    arguments = ["--model=test_resnet", "--size=48", "--epochs=4", "--batch-size=16"]
    run = subprocess.run(
        [sys.executable, "-c", RUN, "examples/train_timm.py", "examples/timm.yaml", *arguments],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=environment(DATA=str(tmp_path), OMP_NUM_THREADS="1"),
    )
    assert run.returncode == 0, run.stderr
    losses, accuracies = np.array(re.findall(r"loss (\S+), accuracy (\S+)", run.stdout), float).T
    print(run.stdout)
    assert losses[2] < losses[0] and losses[3] < 0.7 * losses[0] and accuracies[-1] > 0.9
