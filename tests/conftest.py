import contextlib
import ctypes
import functools
import gc
import importlib.util
import os
import subprocess
import sys

import pytest

from batchwell_service.base.processes import MMAP_THRESHOLD, TRIM_THRESHOLD
from batchwell_service.cli.figures import write_figure_set
from tests.harness import forking
from tests.harness.batches import real_data
from tests.harness.captions import precomp_entry
from tests.harness.processes import Fleet
from tests.harness.project import Project
from tests.harness.toy import Gate, toy_entry, write_pipelines

LAUNCHERS_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK")
LAUNCHERS_VARIABLES += ("SLURM_", "OMPI_COMM_", "MV2_COMM_", "PMI_", "MPI_LOCAL")


def pytest_configure():
    """As in a worker, freed arrays keep their pages, which would be slow to fault in again."""
    with contextlib.suppress(AttributeError):  # only glibc has mallopt
        for setting, size in ((-3, MMAP_THRESHOLD), (-1, TRIM_THRESHOLD)):
            ctypes.CDLL(None).mallopt(setting, size)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import stays, so searching it for garbage is wasted time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # tests import large libraries too
        gc.enable()
        forking.use_huge_pages()


@pytest.fixture(scope="module", autouse=True)
def frozen_survivors():
    """Or each full collection would search the caches and late imports of all files before."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            is_setting = name.startswith("BATCHWELL_") and not name.startswith("BATCHWELL_TEST_")
            if is_setting or name.startswith(LAUNCHERS_VARIABLES):
                patch.delenv(name)
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # or it asks the network at each import
        patch.setenv("BATCHWELL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_starts(isolated_environment):
    if not forking.is_possible():
        yield
        return
    with forking.running_template() as template, pytest.MonkeyPatch.context() as patch:
        patch.setattr(forking.Popen, "template", template)
        patch.setattr(subprocess, "Popen", forking.Popen)
        yield template


@pytest.fixture(scope="session")
def template_with(quick_starts):
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda *names: stack.enter_context(quick_starts.with_imports(*names)))


@pytest.fixture
def preload(template_with, monkeypatch):
    """Has the test's scripts forked too, and names slow imports, such as torch."""

    def preload(*names):
        if forking.is_possible():
            monkeypatch.setattr(forking.Popen, "forks_scripts", True)
        if forking.is_possible() and names:
            monkeypatch.setattr(forking.Popen, "template", template_with(*names))

    return preload


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    forking.Popen.is_wanted = not any(map(item.get_closest_marker, ["fresh_interpreters", "slow"]))


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path / "logs") as processes:
        yield processes
        for process in processes.processes:  # pytest shows this if the test fails
            print(f"--- {process.log_path.name}\n{process.log[-3000:]}")


@pytest.fixture(scope="module")
def module_fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("logs")) as processes:
        yield processes


@pytest.fixture(scope="session")
def figures(tmp_path_factory):
    """A generated COCO-format folder with its pipelines.yaml. Copy it before changing it."""
    return write_figure_set(tmp_path_factory.mktemp("figures"), photos=24).parent


@pytest.fixture(scope="session")
def data():
    if not real_data():
        pytest.skip("needs real files; set BATCHWELL_TEST_DATA")
    return real_data()


@pytest.fixture(scope="session")
def reference(data):
    """The original loaders, which lie beside the real files."""
    path = data.parent / "reference/reference.py"
    if not path.exists():
        pytest.skip("needs the original loaders beside BATCHWELL_TEST_DATA")
    module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("reference", path)
    )
    exec(compile(path.read_text(), str(path), "exec"), vars(module))  # writes no __pycache__ there
    return module


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    """A gateway with the embedded broker, for tests that do it no harm."""
    folder = tmp_path_factory.mktemp("toys")
    entries = {"toy": toy_entry(22), "grouped": toy_entry(22, groups=3), "other": toy_entry(23)}
    with Fleet(folder) as processes:
        gateway = processes.gateway(write_pipelines(folder, **entries), workers=2)
        gateway.file = folder / "pipelines.yaml"
        yield gateway


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    made = Project(tmp_path / "project")
    yield made
    made.forget()


@pytest.fixture
def pipeline_file(tmp_path):
    """Writes a file beside the data in `tmp_path`, with one pipeline, "it"."""
    return lambda source=(), **recipe: write_pipelines(tmp_path, it=precomp_entry(source, **recipe))
