import subprocess
import sys

import pytest

from tests.harness.processes import environment

PROGRAM = """
import resource, sys
from batchwell_service.data.compiled import kernel

@kernel
def twice(number):
    return 2 * number

if sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
assert twice(21) == 42
print("loaded" if twice.stats.cache_hits else "compiled")
"""


@pytest.fixture
def run(tmp_path, preload):
    preload()
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(*arguments):
        command = [sys.executable, tmp_path / "program.py", *arguments]
        variables = environment()
        variables.pop("NUMBA_CACHE_DIR", None)  # so the code is kept beside the program
        return subprocess.check_output(command, env=variables, text=True).strip()

    return run


@pytest.mark.parametrize("suffix", ["nbi", "nbc"], ids=["index", "code"])
def test_machine_code_that_a_crash_left_empty_is_compiled_and_kept_again(run, tmp_path, suffix):
    assert run() == "compiled"
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(b"")
    assert [run(), run()] == ["compiled", "loaded"]


def test_a_full_disk_costs_only_the_time_to_compile(run):
    assert run("with a full disk") == "compiled"
