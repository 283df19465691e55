"""A plugin that deals the quick tests to their runners, by file, so that no core stands idle."""

import functools
import re

import pytest
from xdist.scheduler import LoadFileScheduling

from tests.harness.processes import ROOT

_WAITING = ("tests/faults/", "tests/gateway/", "tests/cli/", "tests/app/")  # for leases and such
_WAITING += ("tests/data/storage/", "tests/contract/")
_COMPUTING = ("tests/data/imaging/", "tests/data/test_", "tests/recipes/")
_TORCH_RUNNER, _COMPUTING_RUNNERS = "gw0", ("gw0", "gw1")


@functools.cache
def needs_torch(file):
    """It takes seconds to import and makes every fork slower, so only one runner has it."""
    imports = r"(import |from |batchwell\.)torch|preload\(.*torch|import_torchvision"
    return bool(re.search(imports, (ROOT / file).read_text()))


def pytest_ignore_collect(collection_path, config):
    runner = getattr(config, "workerinput", {}).get("workerid", _TORCH_RUNNER)
    if runner != _TORCH_RUNNER and collection_path.match("test_*.py"):
        return needs_torch(collection_path) or None
    return None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return Scheduling(config, log)


class Scheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        file = super()._split_scope(nodeid)
        return "torch" if needs_torch(file) else file

    def _check_nodes_have_same_collection(self):
        """xdist goes on to deal out the first runner's tests, so these must be all."""
        collections = self.registered_collections
        (first,) = (node for node in collections if node.gateway.id == _TORCH_RUNNER)
        whole = collections.pop(first)
        self.registered_collections = {first: whole, **collections}
        rest = [test for test in whole if self._split_scope(test) != "torch"]
        assert all(tests == rest for tests in collections.values()), "the runners' tests differ"
        self.config.pluginmanager.get_plugin("session").testscollected = len(whole)
        return True

    def _assign_work_unit(self, node):
        """Two runners begin with the tests that compute, and the others with those that wait."""
        runner = node.gateway.id
        first, last = _WAITING, _COMPUTING
        if runner in _COMPUTING_RUNNERS:
            first, last = last, first

        def turn_of(share):
            if share == "torch":
                return -1 if runner == _TORCH_RUNNER else 3
            return 0 if share.startswith(first) else 2 if share.startswith(last) else 1

        self.workqueue.move_to_end(min(self.workqueue, key=turn_of), last=False)
        super()._assign_work_unit(node)
