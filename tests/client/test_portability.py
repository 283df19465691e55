"""The client holds to Python 3.10, and to what macOS and Windows have."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import batchwell
from batchwell_service.__main__ import main
from tests.harness.processes import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# The client, and the few modules of the service that it runs.
PATTERNS = PROJECT["tool"]["ruff"]["per-file-target-version"]
FILES = sorted(file for pattern in PATTERNS for file in ROOT.glob(pattern))
# Python's documentation marks these as being for Unix or for Windows.
OF_ONE_SYSTEM = {
    *("crypt", "curses", "fcntl", "grp", "nis", "ossaudiodev", "posix", "pty", "pwd", "readline"),
    *("resource", "spwd", "syslog", "termios", "tty", "msvcrt", "nt", "winreg", "winsound"),
}
MODULE_OF = {"grpcio": "grpc", "protobuf": "google"}
TRAINERS_OWN = {"torch", "accelerate", "transformers", "lightning", "pytorch_lightning"}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_it_imports_only_what_every_system_has():
    required = (Requirement(each).name for each in PROJECT["project"]["dependencies"])
    allowed = {"batchwell", *TRAINERS_OWN, *(MODULE_OF.get(name, name) for name in required)}
    allowed |= sys.stdlib_module_names - OF_ONE_SYSTEM
    others = {
        name
        for file in FILES
        for name in imports_of(file)
        if name.partition(".")[0] not in allowed
        and Path(ROOT, "service", *name.split(".")).with_suffix(".py") not in FILES
    }
    assert len(FILES) > 40 and others == {"batchwell_service.app.local"}


@pytest.mark.parametrize(
    "system", ["win32", *(pytest.param(it, marks=pytest.mark.slow) for it in ("darwin", "linux"))]
)
def test_it_uses_only_what_python_3_10_has_there(system):
    """Without other packages, mypy has only the standard library to compare, and is quick."""
    flags = ["--config-file=", "--python-version=3.10", f"--platform={system}"]
    flags += ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=skip"]
    flags += [f"--disable-error-code={code}" for code in ("arg-type", "valid-type")]
    flags += [f"--cache-dir=.mypy_cache/{system}"]
    files = [file for file in FILES if "_pb2" not in file.name]
    command = [sys.executable, "-m", "mypy", *flags, *files]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_service_names_the_python_that_it_needs(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 10, 12))
    with pytest.raises(batchwell.Error, match=r"local mode needs Python 3\.11 .* this is 3\.10"):
        len(batchwell.Loader("pipelines.yaml", "it", 2))
    with pytest.raises(SystemExit, match=r"the batchwell command needs Python 3\.11"):
        main()
