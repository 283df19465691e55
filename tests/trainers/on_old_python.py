"""Runs pytest on a Python that only the client supports. A newer one runs the gateways.

Usage: on_old_python.py NEWER_PYTHON PYTEST_ARGUMENTS
"""

import importlib
import subprocess
import sys
import typing
import warnings

import pytest
import typing_extensions

import batchwell


class SkipLocalMode:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except (batchwell.Error, AssertionError) as error:  # the latter if another was expected
            for each in (error, error.__context__):
                if str(each).startswith("local mode needs Python"):
                    pytest.skip(str(each))
            raise


class CatchWarnings(warnings.catch_warnings):
    """With the argument that the service's code gives it."""

    def __init__(self, *, action=None, **keywords):
        super().__init__(**keywords)
        self._action = action

    def __enter__(self):
        caught = super().__enter__()
        if self._action:
            warnings.simplefilter(self._action)
        return caught


class Popen(subprocess.Popen):
    """With the argument by which the harness gives a process a group of its own."""

    def __init__(self, *arguments, process_group=None, **keywords):
        keywords.setdefault("start_new_session", process_group == 0)
        super().__init__(*arguments, **keywords)


if __name__ == "__main__":
    assert sys.version_info[:2] == (3, 10)
    for name in ("torch", "accelerate", "pose", "style", "_transport.grpc", "_transport.http"):
        importlib.import_module(f"batchwell.{name}")
    # Only now, and for the harness, which makes the expected batches with the service's code.
    typing.Self, subprocess.Popen = typing_extensions.Self, Popen
    warnings.catch_warnings = CatchWarnings

    from tests.harness import forking, processes

    forking.is_possible = lambda: False
    processes.BATCHWELL[0] = sys.argv[1]
    sys.exit(pytest.main(sys.argv[2:], [SkipLocalMode()]))
