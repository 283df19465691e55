"""What every source and recipe must do."""

import importlib
import json
import pkgutil
import shutil
from typing import NamedTuple

import numpy as np
import pytest

from batchwell import Loader
from batchwell_service.recipes import RECIPES
from batchwell_service.sources import SOURCES
from batchwell_service.sources.paired.options import Partner
from batchwell_service.transforms import TRANSFORMS
from batchwell_service.usercode.importing import load
from tests.contract import examples
from tests.harness.batches import digests, open_pipeline, undisturbed
from tests.harness.processes import ROOT
from tests.harness.toy import write_pipelines

MODULES = [module.name for module in pkgutil.iter_modules(examples.__path__)]


class Example(NamedTuple):
    file: object
    entries: dict
    files_before: dict


def listing(folder):
    files = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.stat().st_mtime_ns for path in files if path.is_file()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        entries = importlib.import_module(f"{examples.__name__}.{name}").entries(folder)
        return Example(write_pipelines(folder, **entries), entries, listing(folder))

    return {name: build(name) for name in MODULES}


@pytest.fixture(params=MODULES)
def example(request, built, preload):
    if request.param == "library":
        preload("torch")
    return built[request.param]


@pytest.mark.parametrize(
    ("part", "registered"), [("source", SOURCES), ("recipe", RECIPES), ("transforms", TRANSFORMS)]
)
def test_every_registered_type_has_an_example(built, part, registered):
    found = [entry.get(part, []) for each in built.values() for entry in each.entries.values()]
    parts = [one for some in found for one in (some if isinstance(some, list) else [some])]
    assert {each.get("type", "function") for each in parts} >= set(registered)


@pytest.mark.parametrize("registered", [SOURCES, RECIPES, TRANSFORMS])
def test_every_option_has_a_line_in_the_docs(registered):
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for name in registered:
        found = load(registered[name])
        assert [key for key in found.options_type.model_fields if f"`{key}`" not in docs] == []


def test_every_option_of_a_partner_has_a_line_in_the_docs():
    docs = (ROOT / "docs/pairs.md").read_text()
    assert [key for key in Partner.model_fields if f"`{key}`" not in docs] == []


def test_worker_processes_give_the_undisturbed_bytes_and_write_nothing(example, fleet):
    gateway = fleet.gateway(example.file, workers=2)
    for name in example.entries:
        with Loader(gateway.grpc, name, 4, seed=3) as loader:
            received = []
            for _ in range(2):  # a mix's buckets may give each epoch another length
                steps, epoch = len(loader), digests(loader)
                assert len(epoch) == steps
                received += epoch
            json.dumps(loader.meta)
        assert received == digests(undisturbed(example.file, name, 4, epochs=2, seed=3)), name
    assert listing(example.file.parent) == example.files_before


def test_without_augmentation_nothing_is_random_and_the_rows_are_the_same(example):
    plain = {"augment": False}
    for name in example.entries:
        runs = [
            digests(undisturbed(example.file, name, 3, shuffle=False, seed=seed, options=plain))
            for seed in (1, 2)
        ]
        assert runs[0] == runs[1], name
        pipeline = open_pipeline(example.file, name)
        rows = pipeline.variant(plain).selection.items
        assert np.array_equal(rows, pipeline.default.selection.items), name


def test_fingerprints_outlive_a_move(example, tmp_path):
    moved = shutil.copytree(example.file.parent, tmp_path / "moved", copy_function=shutil.copyfile)
    for name in example.entries:
        here, there = (open_pipeline(f, name) for f in (example.file, moved / example.file.name))
        assert here.default.plan_fingerprint == there.default.plan_fingerprint, name
        assert here.queue == there.queue, name
