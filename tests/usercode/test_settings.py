"""What a script assigns after an import, against a second, fresh import."""

import importlib

import pytest

from batchwell.wire.errors import InvalidInput
from batchwell_service.usercode.settings import refuse_other_settings, settings_of

MODULE = """
    import argparse, time
    import numpy as np
    SIZE = args = _table = None
    CLASSES, MEAN, CONFIG, SEEN, _warned = ["a"], np.zeros(1), {}, {}, False
    RUN = f"runs/{time.time()}"
    root = "unrelated"

    class Data:
        loaded = False
        def __getitem__(self, index):
            global _warned, _table
            _warned, _table, Data.loaded, self.root = True, [1, 2], True, 1
            return SIZE, CLASSES, MEAN, CONFIG.get("size"), args and args.size, RUN, remember()
        def fallback(self): return globals().get("LATE", 32)

    def remember():
        SEEN["count"] = 1
"""


def compare(project, statement):
    def settings(statement, **how):
        project.forget()
        module = importlib.import_module("mine")
        exec(statement, vars(module))
        return settings_of({"mine:Data": module.Data}, frozenset(["mine"]), **how)

    project.write("mine.py", MODULE)
    refuse_other_settings(settings(statement), settings("", with_unused=True))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("SIZE = 48", "mine.SIZE is 48 in this process, but not set"),
        ("args = argparse.Namespace(size=48)", "mine.args.size is 48"),
        ("CONFIG['size'] = 48", "mine.CONFIG.size is 48"),
        ("CLASSES = ['a', 'b']", "mine.CLASSES is"),
        ("MEAN = np.ones(1)", r"mine.MEAN is \[1.0\]"),
        ("LATE = 48", "mine.LATE is 48"),
    ],
)
def test_a_later_assignment_is_refused(project, monkeypatch, statement, message):
    monkeypatch.syspath_prepend(project.folder)
    with pytest.raises(InvalidInput, match=message):
        compare(project, statement)


def test_what_the_dataset_assigns_itself_or_does_not_use_is_no_setting(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    assert compare(project, "Data()[0]; root = 'another'; index = 3") is None


def asserting():
    assert MODULE


def test_code_that_pytest_has_rewritten_is_not_compared():
    assert not settings_of({"it:asserting": asserting}, frozenset(["tests"]))["it.asserting"]
