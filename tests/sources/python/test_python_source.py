"""The python source: its factory, its seeding and its errors."""

import random

import numpy as np
import pytest
import torch

from batchwell import BadSampleWarning, Error, Loader
from batchwell.wire.errors import Changed, InvalidInput, Unavailable
from tests.harness.batches import digests, open_pipeline, undisturbed

DRAWS = """
import cv2, torch
noise = cv2.randu(np.zeros(1), 0, 1)[0]
return index, random.random(), np.random.random(), torch.rand(1, dtype=torch.float64)[0], noise
"""


def table(file, batch_size, **arguments):
    batches = undisturbed(file, "it", batch_size, **arguments)
    return np.concatenate([np.stack(batch, axis=1) for batch in batches])


def test_draws_depend_on_the_seed_the_epoch_and_the_sample_alone(project, preload):
    preload("torch")
    project.dataset(DRAWS)
    file = project.file()
    two_epochs = table(file, 4, epochs=2)
    assert np.array_equal(two_epochs, table(file, 3, epochs=2))
    assert np.array_equal(two_epochs[1::2], table(file, 2, epochs=2, rank=1, world_size=2))
    draws = np.concatenate([two_epochs, table(file, 4, seed=1)])[:, 1:]
    assert len(np.unique(draws)) == draws.size


def test_the_seeds_never_change(project):
    project.dataset("return random.random(), np.random.random()")
    assert table(project.file(), 8)[0].tolist() == [0.3564481621236888, 0.48834549286207907]
    assert (
        open_pipeline(project.file(), "it").source.index.identity
        == "604a0e15bda34b76bc01b2643fd097fd"
    )


@pytest.mark.fresh_interpreters
def test_a_library_that_is_first_imported_inside_a_sample_is_seeded_too(project):
    project.dataset("import cv2\nreturn cv2.randu(np.zeros(3), 0, 1)", length=2)
    with Loader(project.file(), "it", 2, workers=1) as loader:
        assert digests(loader) == digests(undisturbed(project.file(), "it", 2))


def test_the_factory_is_seeded_and_leaves_the_trainers_generators_alone(project, preload):
    preload("torch")
    code = """
        import random, numpy, torch
        def make(count, root):
            return [(random.random(), numpy.random.rand(), torch.rand(1), root)] * count
    """
    project.write("mine.py", code)
    file = project.file({"factory": "mine:make", "args": {"count": 2}, "paths": {"root": "data"}})

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    open_pipeline(file, "it")
    assert states() == before
    (first,), (second,) = (list(undisturbed(file, "it", 2, seed=seed)) for seed in (0, 1))
    assert digests([first]) == digests([second])
    assert first[3] == (str(project.folder / "data"),) * 2


def test_the_users_collate_gets_the_samples_as_they_are_and_is_seeded(project, preload):
    preload("torch")
    collate = """
        def mix(samples):
            import torch
            return torch.cat(samples), {"weight": random.random()}
    """
    project.dataset("import torch\nreturn torch.ones(index)", length=4, more=collate)
    file = project.file({"collate": "mine:mix"})
    first, second = undisturbed(file, "it", 2, shuffle=False)
    assert (type(first), first[0].shape, second[0].shape) == (tuple, (1,), (5,))
    assert first[1] != second[1]
    assert digests([first, second]) == digests(undisturbed(file, "it", 2, shuffle=False))


def test_an_exception_reaches_the_trainer_and_a_bad_sample_is_replaced(project, fleet):
    body = """
        if index == 1:
            raise batchwell.BadSample("its label is lost")
        return 10 // (index - 5)
    """
    project.dataset(body)
    gateway = fleet.gateway(project.file())
    with Loader(gateway.grpc, "it", 4, shuffle=False, with_info=True) as loader:
        batches = iter(loader)
        with pytest.warns(BadSampleWarning, match="sample 1 .*its label is lost"):
            _, info = next(batches)
        assert info.valid.tolist() == [True, False, True, True]
        with pytest.raises(Error) as caught:
            next(batches)
    for part in ("sample 5 of mine:Data", "mine.py", "10 // (index - 5)", "ZeroDivisionError"):
        assert part in str(caught.value)
    for key in ("factory", "transforms", "collate", "type"):
        loader = Loader(gateway.grpc, "it", 4, options={key: "mine:Data"})
        refusal = "write 'transforms' like" if key == "transforms" else f"unknown key '{key}'"
        with loader, pytest.raises(InvalidInput, match=refusal):
            len(loader)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("open('/no/such/file')", Error),
        ("raise OSError('image file is truncated')", Error),
        ("raise SystemExit(1)", Error),
        *(
            (f"import errno\nraise OSError(errno.{name}, 'lasting')", Error)
            for name in ("ENAMETOOLONG", "EPERM", "ELOOP", "EROFS")
        ),
        ("raise OSError(5, 'Input/output error')", Unavailable),
        ("raise OSError('wrapped') from ConnectionResetError()", Unavailable),
    ],
)
def test_only_an_outage_is_retried(project, body, kind):
    project.dataset(body)
    with pytest.raises(Error, match=r"(?s)sample 0 of mine:Data failed.*mine\.py") as caught:
        next(undisturbed(project.file(sample_timeout=0.3), "it", 1, shuffle=False))
    assert type(caught.value) is kind


def test_a_picture_that_breaks_only_when_decoded_is_blamed_on_its_sample(project):
    body = """
        import io, PIL.Image
        PIL.Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "PNG")
        return {"image": PIL.Image.open(io.BytesIO(file.getvalue()[: 999 if index == 2 else None]))}
    """
    project.dataset(body)
    with pytest.raises(Error, match=r"(?s)sample 2 of mine:Data.*truncated"):
        next(undisturbed(project.file(), "it", 8))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"factory": "mine.Data"}, "as module:name"),
        ({"factory": "mine.py:Data"}, "as module:name"),
        ({"factory": "absent:Data"}, "No module named 'absent'; put it in /"),
        ({"factory": "broken:Data"}, r"KeyError: 1 \(.*broken.py, line 1\)"),
        ({"factory": "mine:Dat"}, "did you mean 'Data'"),
        ({"factory": "__main__:Data"}, "move it into a module"),
        ({"factory": "csv:Data"}, "rename your module"),
        ({"factory": "mine:random"}, "cannot be called"),
        ({"factory": "mine:stream"}, "returned a generator; return an object with __len__"),
        ({"factory": "builtins:list"}, "returned 0 samples"),
        ({"args": {"splt": 1}}, "takes no arguments"),
        ({"collate": "mine:absent"}, "cannot import 'mine:absent'"),
    ],
)
def test_a_mistake_is_refused_at_the_start(project, source, message):
    project.dataset("return index", more="def stream(): yield 1")
    project.write("broken.py", "{}[1]")
    project.write("csv.py", "Data = list")
    with pytest.raises(InvalidInput, match=message):
        open_pipeline(project.file(source), "it")


def test_a_dataset_whose_length_has_changed_ends_the_stream(project):
    project.write(
        "mine.py", "import os\nData = lambda root: [n for n in os.listdir(root) if '.' in n]"
    )
    pipeline = open_pipeline(project.file({"paths": {"root": "."}}), "it")
    project.write("new.txt", "")
    with pytest.raises(Changed, match="now has 3 samples, and had 2"):
        pipeline.default.maker.warm_up()
