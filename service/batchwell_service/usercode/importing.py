"""Finds the class or function that a pipelines file names."""

import functools
import importlib
import inspect
import re
import sys
import threading
import traceback
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import suggest

_NAME = re.compile(r"[\w-]+(\.[\w-]+)*(?<!\.py):\w+(\.\w+)*")
_being_imported: set[tuple[int, str]] = set()  # by thread


def find_class(
    name: object, built_in: Mapping[str, str], base: type, folder: Path, where: str
) -> Any:
    if name is None:
        raise InvalidInput(f"{where}: 'type' is missing; use one of: {', '.join(built_in)}")
    if isinstance(name, str) and name in built_in:
        return load(built_in[name])
    if not isinstance(name, str) or ":" not in name:
        raise InvalidInput(f"{where}: unknown type {name!r}; {suggest(name, built_in)}")
    found = find_callable(name, folder, where)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InvalidInput(f"{where}: {name!r} is not a subclass of {base.__name__}")
    if inspect.isabstract(found):
        missing = ", ".join(sorted(vars(found)["__abstractmethods__"]))
        raise InvalidInput(f"{where}: {name!r} lacks methods; add {missing}")
    return found


def find_callable(name: str, folder: Path, where: str) -> Any:
    """Imports the user's `module:name`, from Python's path or else from `folder`."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(f"{where}: write {name!r} as module:name, like 'my_project.data:make'")
    module_name, _, attributes = name.partition(":")
    if module_name == "__main__":
        raise InvalidInput(f"{where}: workers cannot import {name!r}; move it into a module")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()  # a notebook may have written the module a moment ago
    _refuse_if_shadowed(module_name.partition(".")[0], folder, where)
    found = _imported(module_name, name, folder, where)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            known = [each for each in dir(found) if not each.startswith("_")]
            raise InvalidInput(f"{where}: cannot import {name!r}; {suggest(attribute, known)}")
        found = getattr(found, attribute)
    if not callable(found):
        raise InvalidInput(f"{where}: {name!r} cannot be called; name a function or a class")
    return found


def load(name: str) -> Any:
    """A built-in `module:name`, or one that `find_callable` has found."""
    module, _, attributes = name.partition(":")
    return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))


def _imported(module: str, name: str, folder: Path, where: str) -> Any:
    if (key := (threading.get_ident(), module)) in _being_imported:
        raise InvalidInput(
            f"{module} uses its loader as it is imported, and so would every worker; put that "
            """code under 'if __name__ == "__main__":'"""
        )
    _being_imported.add(key)
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        why = _why(error, name, folder)
        raise InvalidInput(f"{where}: cannot import {name!r}: {why}") from error
    finally:
        _being_imported.remove(key)


def _refuse_if_shadowed(top: str, folder: Path, where: str) -> None:
    beside, first = PathFinder.find_spec(top, [str(folder)]), PathFinder.find_spec(top)
    if not (beside and beside.origin and first and first.origin):
        return
    if Path(beside.origin).read_bytes() != Path(first.origin).read_bytes():
        raise InvalidInput(
            f"{where}: Python finds {first.origin} before {beside.origin}; rename your module"
        )


def _why(error: BaseException, name: str, folder: Path) -> str:
    if isinstance(error, ModuleNotFoundError) and re.match(rf"{error.name}[.:]", name):
        return f"{error}; put it in {folder}, install it, or set PYTHONPATH"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
