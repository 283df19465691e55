"""Notices what the user's modules hold in one process, and will not hold in a worker.

A worker imports them afresh. It knows nothing of what a script has assigned since its own import.
"""

import argparse
import enum
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.usercode.modules import file_of, is_users
from batchwell_service.usercode.reach import names_in, reachable

_SCALARS = (str, int, float, PurePath, enum.Enum)
_HOLDERS = (dict, list, tuple, argparse.Namespace, SimpleNamespace, FunctionType, MethodType)
_CODE = "code "


def settings_of(callables: Mapping[str, Any], packages: frozenset[str]) -> dict[str, str]:
    """The plain values that these functions and classes name, and their code, by dotted path."""

    def enters(value: Any) -> bool:
        kind = value if isinstance(value, type) else type(value)
        is_holder = issubclass(type(value), (*_HOLDERS, staticmethod, classmethod, property))
        return is_holder or is_users(kind.__module__, packages)

    roots = {name.replace(":", "."): _in_script(name, each) for name, each in callables.items()}
    found = list(reachable(roots, packages, enters))
    functions = {
        path: each.__code__
        for path, each in found
        if type(each) is FunctionType and is_users(each.__module__, packages)
    }
    used = {name for code in functions.values() for name in names_in(code)}
    settings = {path: _CODE + fingerprint(_steps(code)) for path, code in functions.items()}
    for path, value in found:
        if path.rpartition(".")[2] in used and (shown := _shown(value)):
            settings[path] = shown
    return settings


def refuse_other_settings(theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    """`theirs` are from the process that opened the pipeline, and `ours` from a fresh import."""
    for path in sorted(theirs.keys() & ours.keys()):
        if theirs[path] == ours[path]:
            continue
        if theirs[path].startswith(_CODE):
            raise InvalidInput(
                f"{path} was edited or replaced after it was imported, so workers would "
                "run other code; restart Python"
            )
        raise InvalidInput(
            f"{path} is {theirs[path]} in this process, but {ours[path]} in a worker, "
            "which imports the module afresh; pass the value through 'args' or an environment "
            "variable"
        )


def packages_of(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name.partition(":")[0].partition(".")[0] for name in names)


def _in_script(name: str, found: Any) -> Any:
    """A script that names itself was imported a second time. Its user thinks of the first."""
    module, _, attributes = name.partition(":")
    script = sys.modules["__main__"]
    files = file_of(script), file_of(sys.modules.get(module))
    if not (files[0] and files[1] and os.path.realpath(files[0]) == os.path.realpath(files[1])):
        return found
    own: Any = script
    for attribute in attributes.split("."):
        own = getattr(own, attribute, None)
    return found if own is None else own


def _shown(value: Any) -> str | None:
    """None for what may well differ, such as a cache that is not yet filled."""
    if type(value) in (list, tuple):
        is_size = 0 < len(value) <= 4 and all(type(part) in (int, float) for part in value)
        return repr(value) if is_size else None
    return ascii(value)[:200] if issubclass(type(value), _SCALARS) else None


def _steps(code: CodeType) -> list[Any]:
    constants = [
        _steps(each) if isinstance(each, CodeType) else _shown(each) for each in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]
