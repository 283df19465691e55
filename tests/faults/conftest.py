import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchwell import Loader
from tests.harness.batches import digests, undisturbed
from tests.harness.toy import toy_entry, write_pipelines

BATCH_SIZE = 4
_expected = {}  # by the text of the file, which most modules share


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """30 batches of two frames each: more than any buffer on the way holds."""
    return write_pipelines(tmp_path_factory.mktemp("toy"), toy=toy_entry(120, size=500_000))


@pytest.fixture(scope="module")
def expected(file):
    if (text := file.read_text()) not in _expected:
        _expected[text] = digests(undisturbed(file, "toy", BATCH_SIZE, epochs=4, shuffle=False))
    return _expected[text]


@pytest.fixture
def connect():
    with contextlib.ExitStack() as loaders:

        def connect(target, pipeline="toy", **arguments):
            arguments = {"shuffle": False, "timeout": 60} | arguments
            return loaders.enter_context(Loader(target, pipeline, BATCH_SIZE, **arguments))

        yield connect


@pytest.fixture
def in_background():
    """Runs a trainer while the test does the damage."""
    threads = ThreadPoolExecutor(64)
    yield threads.submit
    threads.shutdown(wait=False)
