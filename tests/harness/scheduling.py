"""Deals the quick tests to their runners, file by file, so that no core stands idle."""

import functools
import re

from xdist.scheduler import LoadFileScheduling

from tests.harness.processes import ROOT

_WAITING = ("tests/faults/", "tests/gateway/", "tests/cli/")  # for leases, timeouts and verdicts


@functools.cache
def share_of(file):
    """torchvision takes seconds to import, so one runner gets all the files that need it."""
    needs_it = re.search(r"preload\(.*torch|import_torchvision", (ROOT / file).read_text())
    return "torchvision" if needs_it else file


def turn_of(item):
    """The longest share begins first, and tests that wait run while others have work left."""
    share = share_of(item.nodeid.partition("::")[0])
    return share != "torchvision", not share.startswith(_WAITING)


class Scheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        return share_of(super()._split_scope(nodeid))
