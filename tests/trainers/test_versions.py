"""The client's own tests, on the oldest Python and both ends of its libraries' allowed ranges."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.harness.processes import ROOT, environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MODULES = {
    "grpcio": "grpc",
    "protobuf": "google.protobuf",
    "numpy": "numpy",
    "httpx": "httpx",
    "h2": "h2",
}
# The gateway imports these, and their newest releases refuse an old protobuf.
COMPANIONS = ("grpcio-health-checking", "grpcio-reflection")
CLIENT_TESTS = [
    "tests/client/test_wire.py",
    "tests/client/test_direct_grpc.py",
    "tests/client/test_loader.py",
    "tests/client/test_resume.py::test_resume_at_every_step_then_two_epochs_on",
    "tests/client/test_resume.py::test_a_stored_state_of_format_1_opens",
    "tests/client/test_resume.py::test_world_sizes_agree_on_augmented_pose_samples",
    "tests/gateway/test_access.py::test_tls_and_the_token_guard_both_ports",
    "tests/faults/test_connection.py::test_a_fault_in_mid_frame",
]
# Their own code, or the service's that they run in their process, is for Python 3.11.
NEED_A_NEWER_PYTHON = [f"tests/client/test_{it}.py" for it in ("detection", "portability", "style")]
# Its script uses local mode, in a process where the refusal cannot become a skip.
IN_LOCAL_MODE = "tests/client/test_torch.py::test_a_torch_dataloader_forks_beside_a_live_stream"
# The tests start their gateways and workers with sys.executable, which becomes this Python.
_RUN = """
import importlib, json, sys, batchwell, pytest
modules = {name: importlib.import_module(path) for name, path in json.loads(sys.argv[2]).items()}
assert all(module.__file__.startswith(sys.prefix) for module in modules.values())
print(json.dumps({name: module.__version__ for name, module in modules.items()}), flush=True)
sys.executable = sys.argv[1]
sys.exit(pytest.main(sys.argv[3:]))
"""


def allowed_ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["dependencies"] + project["optional-dependencies"]["service"]
    return [each for each in map(Requirement, listed) if each.name in (*MODULES, *COMPANIONS)]


def lower_bound(requirement):
    (version,) = (each.version for each in requirement.specifier if each.operator == ">=")
    return Version(version)


def make_environment(folder, requirements):
    """Whatever else the tests import comes from this Python's packages, which stand last."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    install = ["--python", python, "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    subprocess.run([sys.executable, "-m", "pip", *install, *requirements], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "fallback.pth").write_text(sysconfig.get_path("purelib"))
    return python


@pytest.mark.parametrize("end", ["oldest", "newest"])
def test_the_client_passes_its_tests(end, tmp_path):
    ranges = allowed_ranges()
    oldest = {each.name: lower_bound(each) for each in ranges}
    if end == "oldest" and sys.version_info >= (3, 12):
        pytest.skip("the oldest numpy has no wheel for this Python; run this on 3.11")
    pins = [f"{name}=={version}" for name, version in oldest.items()]
    python = make_environment(tmp_path / "venv", pins if end == "oldest" else map(str, ranges))
    flags = ["-q", "--no-header", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}"]
    command = [python, "-c", _RUN, sys.executable, json.dumps(MODULES), *flags, *CLIENT_TESTS]
    run = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    used = {name: Version(text) for name, text in json.loads(run.stdout.splitlines()[0]).items()}
    for name in MODULES:
        assert used[name] == oldest[name] if end == "oldest" else used[name] > oldest[name]


def test_the_client_installs_and_passes_its_tests_on_python_3_10(tmp_path):
    old = os.environ.get("BATCHWELL_TEST_PYTHON_3_10")
    if not old:
        pytest.skip("needs Python 3.10 with torch and torchvision; ./dev slow installs them")
    subprocess.run([old, "-m", "venv", "--system-site-packages", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    install = [python, "-I", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, ROOT], check=True)

    alone = "import batchwell.torch, batchwell._transport.grpc, batchwell._transport.http"
    subprocess.run([python, "-I", "-c", alone], check=True)
    command = subprocess.run([python.with_name("batchwell")], capture_output=True, text=True)
    assert command.stderr.startswith("error: the batchwell command needs Python 3.11 or newer")

    for_harness = [f"{ROOT}[service]", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist"]
    subprocess.run([*install, "--only-binary=:all:", *for_harness, "trustme"], check=True)
    flags = ["-q", "--no-header", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}"]
    tests = ["tests/client", *CLIENT_TESTS[-2:], *(f"--ignore={it}" for it in NEED_A_NEWER_PYTHON)]
    flags += ["--deselect", IN_LOCAL_MODE]
    command = [python, "-m", "tests.trainers.on_old_python", sys.executable, *flags, *tests]
    run = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
