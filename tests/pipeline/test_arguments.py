"""A factory that is served by its name, and arguments that a trainer sets."""

import concurrent.futures
import json
import threading
import time

import numpy as np
import pytest

from batchwell import Loader
from batchwell.wire.errors import Changed, InvalidInput, Unavailable
from batchwell_service.pipeline import Blueprint
from batchwell_service.pipeline.config import read_pipelines
from batchwell_service.pipeline.siblings import MOST_SIBLINGS, Siblings
from tests.harness.batches import digests, open_pipeline, undisturbed
from tests.harness.processes import run_batchwell
from tests.harness.project import Project
from tests.harness.toy import write_pipelines

CODE = """
import os, time
import numpy as np

class Data:
    def __init__(self, size=4, split="train", gain=1.0, augment=True, root=None, fault=None):
        if fault == "raise":
            raise KeyError("no such thing")
        time.sleep({"hang": 1000, "slow": 1.5}.get(fault, 0))
        self.size, self.gain, self.augment, self.fault = size, gain, augment, fault
        self.length = {"train": 10, "val": int(os.environ.get("VAL_ROWS", 6))}[split]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.fault == "crash":
            os._exit(3)
        picture = np.full((self.size, self.size, 3), index, np.uint8)
        noise = np.random.random() if self.augment else 0.0
        return {"image": picture, "value": index * self.gain, "noise": noise}

def train():
    return Data()

def val():
    return Data(32, "val")
"""
OVERRIDABLE = {
    "size": {"min": 2, "max": 64},
    "split": ["train", "val"],
    "gain": None,
    "augment": None,
    "fault": ["raise", "hang", "slow", "crash"],
}


def source(**more):
    return {"type": "python", "factory": "mine:Data", "overridable": OVERRIDABLE, **more}


@pytest.fixture(scope="module")
def served(module_fleet):
    """Two machines around one Redis."""
    (project := Project(module_fleet.folder)).write("mine.py", CODE)
    file, url = project.file(source(args={"size": 3})), module_fleet.redis().url
    module_fleet.worker(file, url, 2, wait=False)
    return module_fleet.gateway(file, url)


@pytest.fixture
def mine(project):
    project.write("mine.py", CODE)
    return project


def blueprint(project, **more):
    return Blueprint(read_pipelines(project.file(source(**more)))[0])


def test_functions_are_served_under_their_names(fleet):
    Project(fleet.folder).write("my_project/data.py", CODE)  # where the commands run
    both = "my_project.data:train,my_project.data:val"
    url = fleet.redis().url
    fleet.worker(both, url, wait=False)
    gateway = fleet.gateway("my_project.data:val", url)
    for address in (gateway.grpc, gateway.http):
        with Loader(address, batch_size=4, shuffle=False) as loader:
            assert [batch["value"].tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5]]
            assert loader.meta["pipeline"] == "val"
            assert {each["pipeline"] for each in gateway.status()["trainers"]} == {"val"}


def test_the_commands_take_a_function(mine):
    result = run_batchwell("check", "mine:train,mine:val", cwd=mine.folder)
    assert "train: 10 rows" in result.stdout and "val: 6 rows" in result.stdout
    result = run_batchwell("preview", "mine:val", cwd=mine.folder)
    assert (result.stderr, result.stdout) == ("", "wrote preview.png\n")
    result = run_batchwell("bench", "mine:val", "--seconds=3", "--workers=1", "--json",
                           "--step-seconds=0.1", cwd=mine.folder)  # fmt: skip
    assert json.loads(result.stdout)["pipeline"] == "val"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("mine:trian", "did you mean 'train'"),
        ("yours:train", "No module named 'yours'; put it in /"),
        ("mine.py:train", "with the module's name, like 'my_project.data:train'"),
        ("mine:train,yours:train", "two functions are named 'train'"),
        ("mine:train,mine:val", "name a pipeline; there are several: train, val"),
        ("C:pipelines.yaml", "C:pipelines.yaml"),
    ],
)
def test_a_mistaken_function_is_named(mine, monkeypatch, target, message):
    monkeypatch.chdir(mine.folder)
    with pytest.raises(InvalidInput, match=message):
        len(Loader(target, batch_size=2))


def test_a_gateway_of_several_pipelines_wants_a_name(toys):
    with pytest.raises(InvalidInput, match="there are several: toy, grouped, other"):
        len(Loader(toys.grpc, batch_size=2))


def test_a_trainer_gets_what_the_file_would_give_with_its_arguments(served, mine):
    options = {"size": 5, "split": "val", "gain": 2}
    file = mine.file(source(args=options | {"gain": 2.0}))
    expected = digests(undisturbed(file, "it", 4, epochs=2))
    with (
        Loader(served.grpc, "it", 4, options=options) as own,
        Loader(served.http, "it", 4) as other,
    ):
        assert (len(own.dataset), len(other.dataset)) == (6, 10)
        assert (own.meta["options"]["size"], other.meta["options"]["size"]) == (5, 3)
        first, state = digests(own, 1), own.state_dict()
        assert other.peek()["image"].shape == (4, 3, 3, 3)
        with pytest.raises(InvalidInput, match="other data"):
            other.load_state_dict(state)
    with Loader(served.http, "it", 4, options=options) as resumed:
        resumed.load_state_dict(state)
        assert first + digests(resumed) + digests(resumed) == expected


def test_a_factory_that_fails_harms_no_one_else(served):
    with pytest.raises(InvalidInput, match=r"(?s)'fault': 'raise'.*no such thing"):
        len(Loader(served.grpc, "it", 4, options={"fault": "raise"}))
    with pytest.raises(InvalidInput, match="its samples crash"):
        len(Loader(served.grpc, "it", 4, options={"fault": "crash"}))
    with Loader(served.grpc, "it", 4) as loader:
        assert len(list(loader)) == 3
    assert not any(each["restarts"] for each in served.status()["workers"])


def test_a_factory_has_ten_times_the_patience_of_a_sample(mine):
    file = mine.file(source(), sample_timeout=1)
    with Loader(file, batch_size=4, options={"fault": "slow"}, workers=1) as loader:
        assert len(list(loader)) == 3


def test_a_factory_that_hangs_is_given_up(mine, monkeypatch):
    pipeline = open_pipeline(mine.file(source()), "it")
    monkeypatch.setattr("batchwell_service.pipeline.trial.FACTORY_TIMEOUTS", 0.01)
    with pytest.raises(InvalidInput, match=r"was not made in 0\.6 s"):
        pipeline.under({"fault": "hang"}, seconds=None)


def test_a_worker_with_other_data_for_the_arguments_makes_no_batch(mine, fleet):
    file, url = mine.file(source()), fleet.redis().url
    fleet.worker(file, url, wait=False, VAL_ROWS="7")
    loader = Loader(fleet.gateway(file, url).grpc, "it", 4, options={"split": "val"})
    with loader, pytest.raises(Changed, match="has other data for 'it' than the gateway"):
        loader.peek()


def test_edited_code_makes_no_new_dataset(mine):
    pipeline = open_pipeline(mine.file(source()), "it")
    mine.write("mine.py", CODE.replace("index * self.gain", "index"))
    with pytest.raises(Changed, match=r"mine\.py was edited, so a new process"):
        pipeline.under({"gain": 2}, seconds=None)


def test_arguments_reach_the_members_of_a_mix_and_a_recipe_of_the_same_option(mine):
    mix = {"type": "mix", "sources": [source(), source(overridable=[])]}
    file = write_pipelines(mine.folder, it={"source": mix, "recipe": {"type": "image", "size": 2}})
    options = {"split": "val", "augment": False}
    with Loader(file, batch_size=16, shuffle=False, options=options, workers=1) as loader:
        (batch,) = loader
        assert loader.meta["options"]["augment"] is False
    assert batch["source"].tolist() == [0] * 6 + [1] * 10
    assert (np.asarray(batch["noise"]) > 0).tolist() == [False] * 6 + [True] * 10


def test_only_so_many_sets_of_arguments_are_streamed_at_once(mine, monkeypatch):
    monkeypatch.setattr("batchwell_service.gateway.core.MOST_SIBLINGS", 1)
    with Loader(mine.file(source()), batch_size=2, options={"size": 2}, workers=1) as loader:
        batches = iter(loader)
        next(batches)
        connection, request = loader._session.connection, loader._template
        other = type(request)(**vars(request) | {"options": {"size": 3}})
        connection.describe(other)
        connection.open(connection.gateway, request).abort()
        with pytest.raises(Unavailable, match="its limit of 1 sets"):
            connection.open(connection.gateway, other)


def test_siblings_are_opened_once_and_the_least_used_goes():
    opened, may_go_on = [], threading.Event()
    siblings = Siblings(lambda arguments: may_go_on.wait() and opened.append(arguments["n"]))
    waiting = [siblings.opening({"n": n}) for n in [*range(MOST_SIBLINGS), 0]]
    with pytest.raises(Unavailable, match="other sets of options are being made"):
        siblings.opening({"n": 100})
    may_go_on.set()
    concurrent.futures.wait(waiting)
    for n in (100, 0, 2, 1):
        siblings.opening({"n": n}).result()
    assert (sorted(opened[:-2]), opened[-2:]) == (list(range(MOST_SIBLINGS)), [100, 1])


def test_a_failure_is_remembered_only_for_a_while(monkeypatch):
    siblings = Siblings(lambda _: 1 / 0)
    concurrent.futures.wait([failed := siblings.opening({})])
    assert siblings.opening({}) is failed
    later = time.monotonic() + 60
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert siblings.opening({}) is not failed


@pytest.mark.parametrize(
    ("options", "arguments", "rest"),
    [
        ({"size": 4, "gain": 1, "split": "train", "fault": None}, {}, {}),
        ({"size": 8.0, "gain": 2}, {"size": 8, "gain": 2.0}, {}),
        ({"augment": False}, {"augment": False}, {"augment": False}),
    ],
)
def test_arguments_are_spelt_one_way(mine, options, arguments, rest):
    assert repr(blueprint(mine).arguments.divide(options, "")) == repr((arguments, rest))


@pytest.mark.parametrize(
    ("overridable", "options", "message"),
    [
        (OVERRIDABLE, {"size": 65}, "size is 65, but it should be a whole number from 2 to 64"),
        (OVERRIDABLE, {"size": 2.5}, "a whole number"),
        (OVERRIDABLE, {"size": "8"}, "a whole number"),
        (OVERRIDABLE, {"gain": True}, "a number from"),
        (OVERRIDABLE, {"gain": float("nan")}, "a number from"),
        (OVERRIDABLE, {"augment": 1}, "True or False"),
        (OVERRIDABLE, {"split": "test"}, 'one of "train", "val"'),
        (OVERRIDABLE, {"sise": 8}, "unknown key 'sise'; did you mean 'size'"),
        (OVERRIDABLE, {"$sibling": {}}, "unknown key"),
        (OVERRIDABLE, {"root": "x"}, "cannot set 'root'"),
        (["size"], {"size": 2**31}, "to 2147483647"),
        (["size"], {"size": [8]}, "a whole number"),
        *(("split", {"split": text}, "one word") for text in ("..", "a/b", "a\\b", "", "a\n", 7)),
    ],
)
def test_a_value_beyond_what_is_allowed_is_refused(mine, overridable, options, message):
    arguments = blueprint(mine, overridable=overridable, paths={"root": "."}).arguments
    with pytest.raises(InvalidInput, match=message):
        arguments.divide(options, "")


@pytest.mark.parametrize(
    ("overridable", "message"),
    [
        (["sise"], "'sise' is no argument of mine:Data; .* did you mean 'size'"),
        (["root"], "a trainer can name no path"),
        (["fault"], "list the values that it may take"),
        ({"split": {"max": 3}}, "'min' and 'max' are for numbers"),
        ({"size": {"min": 9, "max": 3}}, "min should not be above"),
        ({"size": {"most": 3}}, "most"),
        ({"size": []}, "at least 1"),
        (True, "it should be like"),
    ],
)
def test_a_mistaken_list_of_arguments_is_refused_at_the_start(mine, overridable, message):
    with pytest.raises(InvalidInput, match=message):
        blueprint(mine, overridable=overridable, paths={"root": "."})
