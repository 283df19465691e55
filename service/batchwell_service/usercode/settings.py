"""Notices what the user's modules hold in one process, and will not hold in a worker.

A worker imports them afresh. It knows nothing of what a script has assigned since its own import.
"""

import argparse
import enum
import os
import re
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.usercode.modules import file_of, is_users
from batchwell_service.usercode.reach import names_in, operands_of, reachable

_SCALARS = (str, int, float, PurePath, enum.Enum)
_HOLDERS = (dict, list, tuple, argparse.Namespace, SimpleNamespace, FunctionType, MethodType)
LIBRARIES = {"torch", "torchvision", "albumentations", "kornia", "timm"}  # of transforms
_FILLERS = {"append", "extend", "setdefault", "update"}
_CODE, _OPTIONAL = "code ", "? "  # begin a value that is a function's, or that a worker may lack
_MOST_SHOWN = 64


def settings_of(
    callables: Mapping[str, Any], packages: frozenset[str], with_unused: bool = False
) -> dict[str, str]:
    """The plain values that these functions and classes name, and their code, by dotted path."""

    def enters(value: Any) -> bool:
        kind = value if isinstance(value, type) else type(value)
        is_holder = issubclass(type(value), (*_HOLDERS, staticmethod, classmethod, property))
        return is_holder or is_users(kind.__module__, packages)

    roots = {name.replace(":", "."): _in_script(name, each) for name, each in callables.items()}
    found = dict(reachable(roots, packages, enters))
    functions = {
        path: each.__code__
        for path, each in found.items()
        if type(each) is FunctionType and is_users(each.__module__, packages)
    }
    used = {name for code in functions.values() for name in names_in(code)}
    own_globals, own_attributes = (
        {name for code in functions.values() for name in operands_of(code, operation)}
        for operation in ("STORE_GLOBAL", "STORE_ATTR")
    )
    filled = {  # such as caches, which a worker's code will fill as this process's did
        name
        for code in functions.values()
        if operands_of(code, "STORE_SUBSCR") or not _FILLERS.isdisjoint(names_in(code))
        for name in names_in(code)
    }
    settings = {}
    for path, value in found.items():
        parts, holder = path.split("."), found.get(path.rpartition(".")[0])
        is_own = parts[-1] in own_attributes if isinstance(holder, type) else False
        is_setting = parts[-1] in used and not (is_own or own_globals.intersection(parts[1:2]))
        if path in functions:
            settings[path] = _code_of(functions[path])
        elif with_unused or is_setting:
            name = parts[-2] if isinstance(holder, dict) else parts[-1]
            may_be_filled = name in filled and (isinstance(holder, dict) or type(value) is list)
            may_be_filled |= name in own_attributes and is_users(type(holder).__module__, packages)
            settings[path] = _OPTIONAL * may_be_filled + _shown(value)
    return settings


def refuse_other_settings(theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    """`theirs` are from the process that opened the pipeline, and `ours` from a fresh import."""
    modules = {path.partition(".")[0] for path in ours}
    for path, marked in sorted(theirs.items()):
        there, here = marked.removeprefix(_OPTIONAL), ours.get(path, "").removeprefix(_OPTIONAL)
        is_code = there.startswith(_CODE)
        if not there or there == here or _are_both_now(there, here):
            continue
        if not here and (is_code or marked != there or path.partition(".")[0] not in modules):
            continue
        if is_code:
            raise InvalidInput(
                f"{path} was edited or replaced after it was imported, so workers would "
                "run other code; restart Python"
            )
        raise InvalidInput(
            f"{path} is {there:.200} in this process, but {here or 'not set':.200} in a worker, "
            "which imports the module afresh; pass the value through 'args' or an environment "
            "variable"
        )


def _are_both_now(*values: str) -> bool:
    """As in the name of a run, which each process makes from its own clock."""
    marks = time.strftime("%Y%m%d"), time.strftime("%m%d%H"), str(time.time())[:6]
    digits = [re.sub(r"\D", "", value) for value in values]
    return any(all(mark in each for each in digits) for mark in marks)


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


def _shown(value: Any) -> str:
    """Empty for what is not set, or cannot be compared."""
    if type(value) is np.ndarray and value.size <= _MOST_SHOWN:
        value = value.reshape(-1).tolist()
    if type(value) in (list, tuple):
        is_plain = value and all(issubclass(type(part), _SCALARS) for part in value[:_MOST_SHOWN])
        return f"{value[:_MOST_SHOWN]!a:.2000} ({len(value)} values)" if is_plain else ""
    library = str(type(value).__module__).partition(".")[0]
    if library in LIBRARIES and callable(value):
        return re.sub(r"0x[0-9a-f]+|\\n *", "", ascii(repr(value)))[1:-1][:4000]
    return ascii(value)[:200] if issubclass(type(value), _SCALARS) else ""


def _code_of(code: CodeType) -> str:
    """Empty where its asserts were compiled in another way than a worker's will be."""
    is_rewritten = sys.flags.optimize or "@pytest_ar" in names_in(code)
    return "" if is_rewritten else _CODE + fingerprint(_steps(code))


def _steps(code: CodeType) -> list[Any]:
    constants = [
        _steps(each) if isinstance(each, CodeType) else _shown(each) for each in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]
