"""Generators that the user's objects keep, and transforms under `augment: false`."""

import numpy as np
import pytest

from batchwell import Loader
from batchwell.wire.errors import InvalidInput
from tests.harness.batches import undisturbed

KEEPERS = """
    import functools, random, threading, numpy as np, torch

    LOCAL = threading.local()
    LOCAL.rng = np.random.default_rng(0)

    @functools.cache
    def cached(): return np.random.default_rng(137)

    SHARED = np.random.default_rng(0)

    class Step:
        __slots__ = ("draw",)
        def __init__(self, rng): self.draw = rng.random

    class Base:
        R = np.random.RandomState(0)

    class Data(Base):
        def __init__(self):
            self.steps = [Step(random.Random(137)) for _ in range(100)]
            self.by_name = {"a": np.random.Generator(np.random.Philox(1))}
            self.torch = functools.partial(torch.rand, 1, generator=torch.Generator())
            self.lazy = None
        def __len__(self): return 16
        def __getitem__(self, index):
            self.lazy = self.lazy or np.random.default_rng(0)
            return np.array([
                index, self.steps[0].draw(), self.steps[99].draw(), self.by_name["a"].random(),
                self.torch().item(), self.R.normal(), SHARED.random(), self.lazy.random(),
                np.random.default_rng().random(), random.Random().random(), cached().random(),
                LOCAL.rng.random(), SHARED.spawn(1)[0].random(),
            ])

    def make_transform(own=np.random.default_rng(3)):
        return lambda sample, rng: np.append(sample, own.random())

    append = make_transform()
"""
DRAWING = """
    import random, cv2, numpy as np
    OWN = random.Random(0)
    def Data(): return [0.0] * 4
    def plain(sample, rng): return sample + 1
    def given(sample, rng): return sample + rng.random()
    def pythons(sample, rng): return sample + random.random()
    def numpys(sample, rng): return sample + np.random.rand()
    def opencvs(sample, rng): return sample + cv2.randu(np.zeros(1), 0, 1)[0]
    def own(sample, rng): return sample + OWN.random()
    def fresh(sample, rng): return sample + np.random.default_rng().random()
    def fresh_python(sample, rng): return sample + random.Random().random()
    def spawned(sample, rng): return sample + rng.spawn(1)[0].random()
    def importing(sample, rng):
        import library
        return sample + 1
"""


def test_generators_that_the_code_keeps_are_seeded_for_each_sample(project, preload):
    preload("torch")
    project.write("mine.py", KEEPERS)
    file = project.file(transforms="mine:append")
    alone = np.concatenate(list(undisturbed(file, "it", 16, epochs=2)))
    with Loader(file, "it", 2, workers=2) as loader:
        assert np.array_equal(np.concatenate([*loader, *loader]), alone)
    assert len(np.unique(alone[:, 1:])) == alone[:, 1:].size


def test_a_generator_that_a_library_makes_as_it_is_imported_is_no_draw(project):
    project.write("mine.py", DRAWING)
    project.write("library.py", "import numpy as np\nnp.random.default_rng()")
    file = project.file(transforms="mine:importing", recipe={"augment": False})
    assert next(undisturbed(file, "it", 4)).tolist() == [1] * 4


@pytest.mark.parametrize(
    "name", ["given", "pythons", "numpys", "opencvs", "own", "fresh", "fresh_python", "spawned"]
)
def test_a_function_that_draws_is_refused_under_augment_false(project, name):
    project.write("mine.py", DRAWING)
    file = project.file(transforms=["mine:plain", f"mine:{name}"], recipe={"augment": False})
    with pytest.raises(InvalidInput, match=f"mine:{name} draws .*when: augment"):
        next(undisturbed(file, "it", 4))


def test_when_says_what_runs_under_augment_false(project):
    project.write("mine.py", DRAWING)

    def batches(when, **options):
        file = project.file(transforms=["mine:plain", {"function": "mine:given", "when": when}])
        with Loader(file, "it", 4, shuffle=False, workers=1, options=options) as loader:
            return np.concatenate([*loader, *loader]).tolist()

    assert batches("augment", augment=False) == [1] * 8
    assert len(set(batches("augment"))) == 8
    always = batches("always", augment=False)
    assert always[:4] == always[4:] and len(set(always)) == 4
