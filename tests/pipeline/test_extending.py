"""Transforms, and sources and recipes of the user's own."""

import re
import shutil

import numpy as np
import pytest

from batchwell import Error
from batchwell.wire.errors import InvalidInput
from tests.harness.batches import coco_entry, digests, open_pipeline, undisturbed
from tests.harness.captions import precomp_entry, some_captions, write_precomp
from tests.harness.processes import ROOT
from tests.harness.toy import write_pipelines

TRANSFORMS = """
    import numpy as np

    def invert(sample, rng):
        np.subtract(255, sample["image"], out=sample["image"])
        return sample | {"own": rng.random(), "global": np.random.random()}

    def add(sample, rng, amount):
        sample["features"] += amount
        return sample

    def count(sample, rng):
        return sample | {"count": len(sample["tokens"]), "first": sample["features"].flat[0]}

    def forget(sample, rng): pass
    def fail(sample, rng): return sample["absent"]
    def one_argument(sample): return sample
"""


def test_a_transform_follows_the_recipe_and_leaves_its_draws_alone(project, figures):
    project.write("mine.py", TRANSFORMS)
    plain = coco_entry(figures, size=96)
    file = write_pipelines(project.folder, plain=plain, it=plain | {"transforms": ["mine:invert"]})
    before, after = (next(undisturbed(file, n, 4, normalize=False)) for n in ("plain", "it"))
    assert np.array_equal(after["image"], 255 - before["image"])
    assert np.array_equal(after["heatmaps"], before["heatmaps"])
    assert len({*after["own"], *after["global"]}) == 8
    assert digests([after]) == digests(undisturbed(file, "it", 4, normalize=False), 1)
    first, second = (open_pipeline(file, name).default for name in ("plain", "it"))
    assert first.plan_fingerprint == second.plan_fingerprint
    assert first.output_fingerprint != second.output_fingerprint


def captions_with(project, transforms):
    project.write("mine.py", TRANSFORMS)
    write_precomp(project.folder, some_captions(6), 6)
    return write_pipelines(project.folder, it=precomp_entry() | {"transforms": transforms})


def test_transforms_run_in_order_and_their_fields_follow_a_sorted_batch(project):
    file = captions_with(project, [{"function": "mine:add", "args": {"amount": 100}}, "mine:count"])
    (batch,) = undisturbed(file, "it", 6)
    assert batch["count"].tolist() == batch["lengths"].tolist()
    assert batch["first"].tolist() == (100 + 6 * batch["index"]).tolist()


def test_a_transform_that_works_in_place_leaves_the_dataset_alone(project):
    project.write("mine.py", TRANSFORMS + "    Data = lambda: [{'features': np.zeros(2)}] * 4")
    file = project.file(transforms=[{"function": "mine:add", "args": {"amount": 1}}])
    assert {float(each["features"].max()) for each in undisturbed(file, "it", 2, epochs=2)} == {1}


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("mine:forget", r"mine:forget on row 0 .* returned None"),
        ("mine:fail", r"(?s)row 0 \(train_caps.txt, line 1\).*mine\.py.*KeyError: 'absent'"),
        ("mine:one_argument", r"must take \(sample, rng\)"),
        ("mine:add", "'amount'"),
        ({"function": "mine:add", "arg": {}}, "did you mean 'args'"),
        (3, "it should be a name"),
    ],
)
def test_a_faulty_transform_is_named(project, transform, message):
    with pytest.raises(Error, match=message):
        next(undisturbed(captions_with(project, [transform]), "it", 6, shuffle=False))


def test_the_manuals_own_source_and_recipe_work(project):
    page = (ROOT / "docs/your-code.md").read_text()
    section = page[page.index("## A source or a recipe of your own") :]
    project.write("signals.py", re.search(r"(?s)```python\n(.*?)```", section)[1])
    project.write("pipelines.yaml", re.search(r"(?s)```yaml\n(.*?)```", section)[1])
    np.save(project.folder / "signals.npy", np.arange(5000).reshape(5, 1000))
    (batch,) = undisturbed(project.folder / "pipelines.yaml", "windows", 5)
    assert batch["window"].shape == (5, 256)
    assert (batch["window"][:, 0] // 1000).tolist() == batch["index"].tolist()
    assert len(set(batch["window"][:, 0] % 1000)) > 1
    moved = shutil.copytree(project.folder, project.folder.with_name("moved"))
    queues = {open_pipeline(f / "pipelines.yaml", "windows").queue for f in (project.folder, moved)}
    assert len(queues) == 1


def test_an_unfinished_class_and_a_missing_recipe_are_refused(project):
    code = "from batchwell_service.extend import Recipe\nclass Half(Recipe): pass"
    project.dataset("return index", more=code)
    with pytest.raises(InvalidInput, match="lacks methods; add __init__, make"):
        open_pipeline(project.file(recipe={"type": "mine:Half"}), "it")
    file = write_pipelines(project.folder, it={"source": precomp_entry()["source"]})
    with pytest.raises(InvalidInput, match="recipe: 'type' is missing"):
        open_pipeline(file, "it")


def test_a_source_may_have_members_with_everyday_names(project):
    project.write(
        "mine.py",
        """
        from batchwell_service import extend as bw

        class Bodies(bw.Source):
            variants = parts = grounds = example = checksums = wishes = ["arm", "leg"]
            settle = verify = parts

            @classmethod
            def scan(cls, options, previous): return bw.Scan("bodies")
            def __len__(self): return len(self.parts)
            def name(self, item): return self.parts[item]
            def __getitem__(self, item): return {"part": self.variants[item]}
        """,
    )
    file = write_pipelines(project.folder, it={"source": {"type": "mine:Bodies"}})
    (batch,) = undisturbed(file, "it", 2, shuffle=False)
    assert batch["part"] == ["arm", "leg"]
