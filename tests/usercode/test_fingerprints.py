"""An edit to the user's code changes what tasks are called, and no checkpoint."""

import importlib
import shutil
import sys

import pytest

from batchwell import Loader
from batchwell.wire.errors import InvalidInput
from batchwell_service.usercode.fingerprints import code_fingerprint
from tests.harness.batches import open_pipeline

FILES = {
    "pkg/__init__.py": "",
    "pkg/data.py": """
        import numpy, helper
        from . import sibling
        from .deep.inner import VALUE
        def make():
            return [1, 2, 3]
        def later():
            import lazy, not_installed
            from space.nested import part
    """,
    "pkg/sibling.py": "from pkg import data",
    "pkg/deep/__init__.py": "",
    "pkg/deep/inner.py": "VALUE = 1",
    "helper.py": "import helpers_helper",
    "helpers_helper.py": "",
    "lazy.py": "",
    "space/nested/part.py": "",
    "collating.py": "def join(samples): return samples",
    "changing.py": "def change(sample, rng): return sample",
    "settings.toml": "",
    "plugins/one.py": "",
}
UNUSED = {"unused.py": "", "pkg/unused.py": "", "plugins/notes.txt": ""}


def fingerprints(file):
    variant = open_pipeline(file, "it").default
    return variant.plan_fingerprint, variant.output_fingerprint


def test_every_module_that_the_code_imports_counts(project):
    for name, code in (FILES | UNUSED).items():
        project.write(name, code)
    file = project.file(
        {"factory": "pkg.data:make", "collate": "collating:join"},
        transforms="changing:change",
        depends_on=["settings.toml", "plugins"],
    )
    plan, output = fingerprints(file)
    for name in FILES | UNUSED:
        project.write(name, (project.folder / name).read_text() + "\nEDITED = 1\n")
        (new_plan, new_output), before = fingerprints(file), output
        assert (new_plan, new_output != before) == (plan, name in FILES), name
        output = new_output


def test_an_installed_package_counts_only_if_it_is_the_one_named(project):
    for name in ("site-packages/own/__init__.py", "site-packages/own/a.py", "site-packages/lib.py"):
        project.write(name, "import lib")
    search = [str(project.folder / "site-packages")]
    before = code_fingerprint(["own:make"], search)
    project.write("site-packages/lib.py", "EDITED = 1")
    assert code_fingerprint(["own:make"], search) == before
    project.write("site-packages/own/a.py", "EDITED = 1")
    assert code_fingerprint(["own:make"], search) != before


def test_datasets_that_differ_only_in_arguments_or_paths_share_no_batches(project):
    project.write("mine.py", "def make(root, split='a'): return [root, split]")
    source = {"type": "python", "factory": "mine:make", "paths": {"root": "a"}}
    queues = set()
    for change in ({}, {"args": {"split": "b"}}, {"paths": {"root": "b"}}):
        queues.add(open_pipeline(project.file(source | change), "it").queue)
    assert len(queues) == 3
    assert open_pipeline(project.file(source | {"paths": {"root": "x/a/"}}), "it").queue in queues


def test_a_path_to_the_files_own_folder_outlives_a_move(project):
    project.write("mine.py", "def Data(root): return [1]")
    file = project.file({"paths": {"root": "."}})
    moved = shutil.copytree(project.folder, project.folder.with_name("moved"))
    assert fingerprints(file) == fingerprints(moved / file.name)


@pytest.mark.parametrize("name", ["mine", "helper", "lazy"])
def test_a_module_edited_after_its_import_is_refused_until_it_is_reloaded(project, name):
    project.write("helper.py", "")
    project.write("lazy.py", "")
    project.write("mine.py", "import helper\ndef Data():\n  import lazy\n  return [1]")
    sys.path.append(str(project.folder))
    importlib.import_module("mine").Data()
    before = fingerprints(project.file())
    with (project.folder / f"{name}.py").open("a") as module:
        module.write("\nEDITED = 1")
    for _ in range(2):
        with pytest.raises(InvalidInput, match=rf"{name}\.py was edited after .*restart Python"):
            fingerprints(project.file())
    importlib.reload(sys.modules[name])
    assert fingerprints(project.file()) != before


def test_a_checkpoint_outlives_an_edit_even_to_code_that_extends_the_path(project):
    code = """
        import os, sys
        def Data():
            sys.path.append(os.path.dirname(__file__) + "/vendored")
            import numbers_of_mine
            return [{scale} * number for number in numbers_of_mine.ALL]
    """
    project.write("vendored/numbers_of_mine.py", "ALL = range(6)")
    project.write("mine.py", code.format(scale=1))
    with Loader(project.file(), "it", 2, shuffle=False, workers=1) as loader:
        assert next(iter(loader)).tolist() == [0, 1]
        state = loader.state_dict()
    project.write("mine.py", code.format(scale=100))
    with Loader(project.file(), "it", 2, shuffle=False, workers=1) as loader:
        loader.load_state_dict(state)
        assert [batch.tolist() for batch in loader] == [[200, 300], [400, 500]]


def test_a_missing_dependency_is_refused(project):
    project.dataset("return index")
    with pytest.raises(InvalidInput, match=r"absent\.toml.*'depends_on'"):
        open_pipeline(project.file(depends_on="absent.toml"), "it")


@pytest.mark.fresh_interpreters
def test_batchwells_own_process_is_not_taken_for_the_users_code(project):
    project.write("mine.py", "import multiprocessing\ndef make(): return [1, 2, 3]")
    pipeline = open_pipeline(project.file({"factory": "mine:make"}), "it")
    assert list(pipeline.blueprint.code_files()) == [str((project.folder / "mine.py").resolve())]
