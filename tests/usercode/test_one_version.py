"""Workers run the code and the settings that the pipeline was opened with, or say why not."""

import subprocess
import sys

import pytest

from batchwell import Loader
from batchwell.wire.errors import Changed
from tests.harness.batches import open_pipeline
from tests.harness.processes import environment

LATE = """
    def Data(): return list(range(400))
    def late(sample, rng):
        if sample == 398:
            {}
        return 1
"""
SCRIPT = """
import argparse, batchwell, config
parser = argparse.ArgumentParser()
parser.add_argument("--size", type=int, default=32)
{top}
def Data():
    return [{value}] * 2
def train():
    with batchwell.Loader("pipelines.yaml", "it", 2, workers=1) as loader:
        print(next(iter(loader)).tolist())
if __name__ == "__main__":
    {guarded}
    train()
"""


@pytest.mark.parametrize(
    ("load", "edited"),
    [
        ("import helper; return helper.VERSION", "helper.py"),
        ("return len(open(__file__.replace('mine.py', 'words.txt')).read())", "words.txt"),
    ],
)
def test_a_file_that_is_first_loaded_after_an_edit_ends_the_stream(project, load, edited):
    project.write("mine.py", LATE.format(load))
    project.write("helper.py", "VERSION = 1")
    project.write("words.txt", "a")
    file = project.file(transforms="mine:late", depends_on="words.txt")
    seen = set()
    with Loader(file, "it", 2, shuffle=False, workers=1) as loader:
        batches = iter(loader)
        next(batches)
        project.write(edited, "VERSION = 2")
        with pytest.raises(Changed, match=f"{edited} was edited after the start"):
            for batch in batches:
                seen.update(batch.tolist())
    assert seen == {1}


def test_an_edit_to_what_is_already_imported_harms_no_stream(project):
    project.write(
        "mine.py", LATE.format("import helper; return helper.VERSION") + "    import helper"
    )
    project.write("helper.py", "VERSION = 1")
    with Loader(project.file(transforms="mine:late"), "it", 2, shuffle=False, workers=1) as loader:
        batches = iter(loader)
        next(batches)
        project.write("helper.py", "VERSION = 2")
        assert [batch.tolist() for batch in batches] == [[1, 1]] * 199


def test_a_module_that_is_found_through_importlib_counts_as_code(project):
    project.dataset("import importlib\nimportlib.import_module('hel' + 'per')\nreturn index")
    queues = set()
    for version in (1, 2):
        project.write("helper.py", f"VERSION = {version}")
        queues.add(open_pipeline(project.file(), "it").queue)
    assert len(queues) == 2


@pytest.mark.parametrize(
    ("top", "value", "guarded", "said"),
    [
        ("args = parser.parse_args()", "args.size", "", "[48, 48]"),
        ("", "parser.parse_known_args()[0].size", "", "[48, 48]"),
        ("SIZE = 32", "SIZE", "SIZE = parser.parse_args().size", "train.SIZE is 48 in this"),
        (
            "",
            "config.Sizes.crop",
            "config.Sizes.crop = 48",
            "Sizes.crop is 48 in this process, but 32",
        ),
        ("", "config.size()", "config.size = lambda: 48", "config.size was edited or replaced"),
        (
            "import torch; grow = torch.nn.Upsample(32)",
            "grow.size",
            "grow = torch.nn.Upsample(48)",
            "train.grow is Upsample(size=48",
        ),
        ("", "config.Sizes.crop", "config.Sizes.other = 48", "[32, 32]"),
    ],
)
def test_a_script_that_is_its_own_factory(project, preload, top, value, guarded, said):
    preload(*["torch"] * ("torch" in top))
    project.write("config.py", "class Sizes: crop = other = 32\ndef size(): return 32")
    project.write("train.py", SCRIPT.format(top=top, value=value, guarded=guarded))
    assert said in run_script(project)


def test_a_script_without_a_guard_is_told_to_have_one(project, preload):
    preload()
    project.write("config.py", "")
    script = SCRIPT.format(top="", value=1, guarded="")
    project.write("train.py", script.replace('__name__ == "__main__"', "True"))
    assert "under 'if __name__" in run_script(project)


def run_script(project):
    project.file({"factory": "train:Data"})
    command = [sys.executable, "train.py", "--size", "48"]
    done = subprocess.run(
        command, cwd=project.folder, env=environment(), capture_output=True, text=True, timeout=100
    )
    return done.stdout + done.stderr
