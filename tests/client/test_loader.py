import copy
import gc
import pickle
import random
import warnings

import numpy as np
import pytest

import batchwell
from batchwell import Loader
from tests.harness.batches import digest, digests, undisturbed
from tests.harness.processes import free_port, wait_until


@pytest.fixture
def make(toys):
    made = []

    def make(batch_size=4, pipeline="toy", **arguments):
        made.append(Loader(toys.grpc, pipeline, batch_size, **arguments))
        return made[-1]

    yield make
    for loader in made:
        loader.close()


@pytest.fixture
def epochs(toys):
    batches = digests(undisturbed(toys.file, "toy", 4, epochs=6))
    return [batches[start : start + 6] for start in range(0, 36, 6)]


def rows(batches):
    return [row for batch in batches for row in batch["index"][batch["valid"]].tolist()]


def test_each_pass_is_the_next_epoch(make, epochs):
    loader = make()
    assert (len(loader), len(loader.dataset), loader.batch_size) == (6, 22, 4)
    assert [digests(loader) for _ in range(3)] == epochs[:3]
    assert (loader.epoch, loader.step) == (2, 6)
    assert len({batch for epoch in epochs for batch in epoch}) == 36


def test_an_epoch_is_fixed_by_the_first_next_and_not_by_iter(make, epochs):
    loader = make()
    iter(loader)
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    assert digests(batches) == epochs[3]
    assert digests(loader) == epochs[4]
    for _ in range(2):
        loader.set_epoch(1)
        assert digests(loader) == epochs[1]


def test_a_broken_off_pass_is_followed_by_the_next_epoch(make, epochs):
    loader = make()
    assert digests(loader, 2) == epochs[0][:2]
    assert digests(loader, 6) == epochs[1]
    assert digests(loader) == epochs[2]


def test_peek_changes_nothing_even_inside_a_pass(make, epochs):
    loader = make()
    assert digest(loader.peek()) == digest(loader.peek()) == epochs[0][0]
    seen = []
    for batch in loader:
        seen.append(digest(batch))
        loader.peek()
    assert seen == epochs[0]


def test_forever_gives_full_batches_across_epochs(make, epochs):
    assert digests(make().forever(), 12) == [*epochs[0][:5], *epochs[1][:5], *epochs[2][:2]]


def test_the_end_of_an_epoch(make):
    assert [len(batch["index"]) for batch in make()] == [4, 4, 4, 4, 4, 2]
    assert len(rows(make(drop_last=True))) == 20 and len(make(drop_last=True)) == 5
    ranks = [list(make(rank=rank, world_size=4)) for rank in range(4)]
    assert {(len(batches), len(batches[-1]["index"])) for batches in ranks} == {(2, 4)}
    assert [batches[-1]["valid"].sum() for batches in ranks] == [2, 2, 1, 1]
    assert sorted(row for batches in ranks for row in rows(batches)) == list(range(22))


def test_an_epoch_of_no_steps_is_an_error(make):
    for batches in (make(30, drop_last=True), make(30).forever()):
        with pytest.raises(batchwell.Error, match=r"no steps.*lower batch_size"):
            list(batches)


def test_shuffle_seed_and_subset(make):
    assert rows(make(shuffle=False)) == list(range(22))
    assert rows(make(seed=1)) != rows(make(seed=2))
    assert sorted(rows(make(subset=7))) == list(range(7))
    assert rows(make(subset=np.array([9, 2, 21]), shuffle=False)) == [9, 2, 21]
    assert len(make(subset=range(5, 15)).dataset) == 10


def test_ranks_are_read_from_the_environment_on_every_pass(make, monkeypatch):
    loader = make(shuffle=False)
    assert len(loader) == 6
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(batchwell.Error, match="no rank"):
        len(loader)
    monkeypatch.setenv("RANK", "1")
    with pytest.warns(UserWarning, match="shard=False") as caught:
        assert rows(loader) == rows(loader) == list(range(1, 22, 2))
    assert [each.category for each in caught].count(UserWarning) == 1 and len(loader) == 3
    with warnings.catch_warnings(action="error"):
        assert rows(make(shuffle=False, shard=False)) == list(range(22))


def test_columns_info_and_normalize(make):
    whole = make().peek()
    name, index = make(columns=("name", "index")).peek()
    assert name == whole["name"] and np.array_equal(index, whole["index"])
    batch, info = make(columns={"gt": "image"}, with_info=True, normalize=False).peek()
    assert list(batch) == ["gt"] and batch["gt"].dtype == np.uint8
    assert np.allclose(whole["image"][:, 1], (batch["gt"][:, 1] / 255 - 0.4) / 0.25, atol=1e-6)
    assert (info.epoch, info.step, info.bad, info.valid.all()) == (0, 0, [], True)
    assert np.array_equal(info.index, index)


def test_options_override_the_recipe(make):
    loader = make(options={"size": 16})
    assert loader.meta["options"]["size"] == loader.peek()["noise"].shape[1] == 16


@pytest.mark.parametrize("prefetch", [0, 3])
def test_arrays_are_writable_and_stay_intact_while_any_view_is_held(make, prefetch):
    kept = []
    for number, batch in enumerate(make(2, options={"size": 1 << 20}, prefetch=prefetch)):
        batch["noise"][0, :8] = number
        if number % 3 == 0:
            view = batch["noise"][0][::4096]
            kept.append((view, view.copy()))
    assert all(np.array_equal(view, original) for view, original in kept)


def test_construction_opens_nothing_and_a_loader_pickles(make, epochs):
    for target in (f"grpc://127.0.0.1:{free_port()}", "no/such/pipelines.yaml"):
        assert iter(pickle.loads(pickle.dumps(Loader(target, "toy", 4))))
    loader = make()
    digests(loader)
    for clone in (pickle.loads(pickle.dumps(loader)), copy.copy(loader)):
        with clone:
            assert digests(clone) == epochs[1]
    assert digests(loader) == epochs[1]


@pytest.mark.parametrize("transport", ["grpc", "http"])
@pytest.mark.parametrize("ending", ["close", "break", "del"])
def test_the_stream_is_freed(toys, transport, ending):
    wait_until(lambda: not toys.status()["streams"])
    loader = Loader(getattr(toys, transport), "toy", 4)
    batches = iter(loader)
    next(batches)
    assert len(toys.status()["streams"]) == 1
    if ending == "close":
        loader.close()
        with pytest.raises(batchwell.Error, match="closed"):
            next(batches)
    elif ending == "del":
        list(batches)
        del loader
    del batches
    gc.collect()
    wait_until(lambda: not toys.status()["streams"], seconds=10)  # before a pause would free it


def test_the_trainers_random_state_is_left_alone(make):
    before = random.getstate(), np.random.get_state()[1].tolist()
    list(make())
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize("transport", ["grpc", "http", "file"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pipeline": "tyo"}, "no pipeline 'tyo'; did you mean 'toy'"),
        ({"options": {"sise": 1}}, "unknown key 'sise'; did you mean 'size'"),
        ({"options": {"groups": 2}}, "cannot override 'groups'"),
        ({"options": {"size": "x"}}, "size is 'x'"),
        ({"subset": [22]}, "rows are 0 to 21"),
        ({"subset": 23}, "has 22 rows"),
        ({"batch_size": 10**6}, "from 1 to 65536"),
        ({"rank": 2, "world_size": 2}, "rank 2"),
    ],
)
def test_a_mistake_gets_one_line(toys, transport, arguments, message):
    arguments = {"pipeline": "toy", "batch_size": 4} | arguments
    with (
        pytest.raises(batchwell.Error, match=message) as caught,
        Loader(getattr(toys, transport), **arguments) as loader,
    ):
        next(iter(loader))
    assert "\n" not in str(caught.value)


def test_an_unknown_column_lists_the_keys(make):
    with pytest.raises(batchwell.Error, match=r"'img'.*image"):
        list(make(columns=("img",)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "localhost:50051"}, "write grpc://localhost:50051"),
        ({"target": "tcp://127.0.0.1:1"}, "use grpc://"),
        ({"target": "grpc://127.0.0.1:port"}, "not an address"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"subset": []}, "subset is empty"),
        ({"subset": [True, False]}, "subset"),
        ({"max_bad": 5}, "max_bad"),
        ({"timeout": 0}, "timeout"),
        ({"columns": "image"}, r"write \('image',\)"),
        ({"options": {"size": object()}}, "JSON"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(arguments, message):
    with pytest.raises(batchwell.Error, match=message):
        Loader(**{"target": "p.yaml", "pipeline": "toy", "batch_size": 4} | arguments)


def test_a_wrong_address_says_what_to_check(toys):
    for address in (
        f"grpc://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        f"grpc://127.0.0.1:{toys.http_port}",
        f"http://127.0.0.1:{toys.grpc_port}",
    ):
        with pytest.raises(batchwell.Error, match=f"{address}.*(gRPC|HTTP) port") as caught:
            len(Loader(address, "toy", 4, timeout=0.3))
        assert "\n" not in str(caught.value)
    with pytest.raises(batchwell.Error, match="not a Batchwell gateway"):
        len(Loader(f"{toys.http}/elsewhere", "toy", 4))


def test_a_model_can_be_sized_before_the_launcher_has_set_the_rank(make, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = make()
    assert loader.meta["pipeline"] == "toy" and len(loader.dataset) == 22
