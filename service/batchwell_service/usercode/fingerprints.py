"""Fingerprints of the user's code, read from its files. Nothing is imported for them."""

import ast
import functools
import hashlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.usercode.modules import NOT_THE_USERS, file_of, is_installed, is_users

Digests = dict[str, str]  # a file's real path -> its digest
# file -> the import that was in force when it was last read, if any, and its digest then
_last_read: dict[str, tuple[ModuleSpec | None, str]] = {}


def code_fingerprint(
    names: Iterable[str], search: Sequence[str], covered: Digests | None = None
) -> str:
    """Covers each `module:name`'s module, and all that it imports apart from libraries.

    Import statements are followed wherever they stand, so the result does not depend on what
    a process happens to have run. The files are added to `covered`.
    """
    covered = {} if covered is None else covered
    waiting = [name.partition(":")[0] for name in names]
    own_packages = {module.partition(".")[0] for module in waiting}
    digests: dict[str, str] = {}
    seen = set()
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        top = module.partition(".")[0]
        if top in NOT_THE_USERS or top == "__main__" or not (spec := _find(module, search)):
            continue
        waiting.append(module.rpartition(".")[0] or top)
        if not spec.origin or not (file := Path(spec.origin)).is_file():
            continue
        if not is_installed(spec.origin):
            digests[module] = _digest(file, covered)
            package = module if spec.submodule_search_locations else module.rpartition(".")[0]
            waiting.extend(_imports(file.read_bytes(), package) if file.suffix == ".py" else ())
        elif top in own_packages:  # installed, and perhaps huge: reading all beats parsing some
            whole = file.parent if spec.submodule_search_locations else file
            digests[module] = _digest(whole, covered)
        if module in digests:
            _refuse_if_stale(module, spec.origin, digests[module])
    return fingerprint(digests)


def digests_of(
    modules: Iterable[str], folders: Sequence[str], before: float
) -> dict[str, tuple[str, str]]:
    """The file and digest of each of these loaded modules that is the user's.

    What was written since `before`, or lies in a hidden folder, is code that a library generated.
    """
    found = {}
    for name in filter(is_users, modules):
        if not (file := Path(file_of(sys.modules[name]) or "").absolute()).is_file():
            continue
        below = [file.relative_to(folder) for folder in folders if file.is_relative_to(folder)]
        if any("/." not in f"/{each}" for each in below) and file.stat().st_mtime < before:
            found[name] = os.path.realpath(file), file_digest(file)
    return found


def _refuse_if_stale(module: str, file: str, digest: str) -> None:
    """Python keeps the code that it imported, which would then run under the edit's name."""
    imported = getattr(sys.modules.get(module), "__spec__", None)  # a reload makes a new one
    if imported and imported.origin != file:
        imported = None
    earlier, earlier_digest = _last_read.get(file, (None, digest))
    if imported and (earlier is None or earlier is imported) and earlier_digest != digest:
        _last_read[file] = imported, earlier_digest
        raise InvalidInput(f"{file} was edited after it was imported; restart Python")
    _last_read[file] = imported, digest


def files_fingerprint(names: Sequence[str], folder: Path, where: str, covered: Digests) -> str:
    """Covers what `depends_on` lists: files, and the Python files under folders."""
    try:
        return fingerprint([_digest(folder / os.path.expanduser(name), covered) for name in names])
    except OSError as error:
        raise InvalidInput(
            f"{where}: cannot read {error.filename}: {error.strerror}; correct 'depends_on'"
        ) from None


def _digest(path: Path, covered: Digests) -> str:
    if path.is_dir():
        files = {file.relative_to(path).as_posix(): file for file in path.rglob("*.py")}
        shown = (name for name in files if "/." not in f"/{name}")  # not .venv, nor editors' files
        return fingerprint({name: _digest(files[name], covered) for name in shown})
    covered[os.path.realpath(path)] = digest = file_digest(path)
    return digest


def file_digest(path: Path) -> str:
    if path.suffix == ".py":  # a checkout on Windows holds the same code
        return fingerprint(path.read_bytes().replace(b"\r\n", b"\n"))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _find(module: str, search: Sequence[str]) -> ModuleSpec | None:
    parent, _, last = module.rpartition(".")
    if parent:
        above = _find(parent, search)
        return _find_in(last, above.submodule_search_locations or []) if above else None
    if spec := _find_in(module, search):
        return spec
    editable_installs = (f for f in sys.meta_path if "editable" in repr(f).lower())
    return next(filter(None, (f.find_spec(module, None) for f in editable_installs)), None)


def _find_in(name: str, folders: Iterable[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, list(folders))
    if spec and not spec.origin:
        # A namespace package would work its folders out again, from sys.path.
        inside = (os.path.join(folder, name) for folder in folders)
        spec.submodule_search_locations = list(filter(os.path.isdir, inside))
    return spec


@functools.lru_cache(1024)
def _imports(source: bytes, package: str) -> list[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # it fails when it is run, if it ever is
        return []
    return [module for node in ast.walk(tree) for module in _imported_by(node, package) if module]


def _imported_by(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        try:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        except ImportError:
            return
        yield module
        yield from (f"{module}.{alias.name}" for alias in node.names)
