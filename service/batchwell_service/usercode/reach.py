"""Walks all that the user's code can reach: attributes, containers, closures and globals."""

import collections
import contextlib
import dis
import functools
import gc
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from batchwell_service.usercode.modules import attributes_of, is_users

_MOST_OBJECTS = 200_000
_MOST_RECORDS, _MOST_PLAIN_OBJECTS = 64, 1024  # of a long list, which would take seconds to walk
_LEAVES = (str, bytes, int, float, type(None), PurePath, np.ndarray, np.generic, logging.Logger)
_SEQUENCES = (list, tuple, collections.deque)
_CACHED = type(functools.cache(int))
Parts = Iterable[tuple[Any, Any]]


def reachable(
    roots: Mapping[str, Any],
    packages: frozenset[str] = frozenset(),
    enters: Callable[[Any], bool] = lambda value: True,
) -> Iterator[tuple[str, Any]]:
    """Each value with its dotted path, which is the same in every process. No code is run.

    Functions of `packages` count as the user's, even if they are installed.
    """
    waiting, seen = collections.deque(roots.items()), set[int]()
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if issubclass(type(value), _LEAVES):
            yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            yield path, value
            if type(value) is FunctionType and is_users(value.__module__, packages):
                waiting.extend(_globals_of(value, packages))
            if enters(value):
                with contextlib.suppress(RuntimeError):  # one of the user's threads changed it
                    parts = _parts(value, packages)
                    waiting.extend((f"{path}.{key}", part) for key, part in parts)


@functools.lru_cache(4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals, attributes and keys that the code may use."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.append(constant)
    return tuple(dict.fromkeys(names))


@functools.lru_cache(4096)
def operands_of(code: CodeType, operation: str) -> frozenset[str]:
    """The names that it uses in one way, such as LOAD_GLOBAL."""
    inner = (operands_of(each, operation) for each in code.co_consts if isinstance(each, CodeType))
    own = (str(each.argval) for each in dis.get_instructions(code) if each.opname == operation)
    return frozenset(own).union(*inner)


def _globals_of(function: FunctionType, packages: frozenset[str]) -> Iterator[tuple[str, Any]]:
    """Those that it names, in its own module and in the user's modules that it names."""
    names = names_in(function.__code__)
    package = function.__globals__.get("__package__")
    imported_inside = [*names, *(f"{package}.{name}" for name in names if package)]
    loaded = names if "globals" in names else operands_of(function.__code__, "LOAD_GLOBAL")
    spaces = [function.__globals__]
    spaces += [vars(sys.modules[name]) for name in imported_inside if is_users(name, packages)]
    for space in spaces:
        # By its file, since a script is `__main__` here and has its own name in a worker.
        file = PurePath(space.get("__file__") or "")
        module = file.parent.name if file.stem == "__init__" else file.stem
        for name in names:
            if name not in space or name.startswith("__"):
                continue
            if space is function.__globals__ and name not in loaded:  # an attribute's namesake
                continue
            if not issubclass(type(value := space[name]), ModuleType):
                yield f"{module}.{name}", value
            elif is_users((inner := attributes_of(value)).get("__name__"), packages) and not any(
                inner is each for each in spaces
            ):
                spaces.append(inner)


def _parts(value: Any, packages: frozenset[str]) -> Parts:
    kind = type(value)
    if kind is FunctionType:
        return [*_closure(value), *enumerate(value.__defaults__ or ()), *_keywords(value)]
    if kind is MethodType:
        return [("self", value.__self__), ("function", value.__func__)]
    if kind is BuiltinMethodType:
        return [("self", value.__self__)]
    if kind in (staticmethod, classmethod):
        return [("function", value.__func__)]
    if kind is property:
        return [("function", value.fget)]
    if issubclass(kind, functools.partial):
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    if kind is _CACHED:  # its results, of which one may be a generator
        held = (part for each in gc.get_referents(value) for part in _values(each))
        return enumerate(part for part in held if not _is_data(type(part)))
    if issubclass(kind, threading.local):
        return dict(vars(value)).items()
    if issubclass(kind, type):
        return _class_parts(value, packages)
    if issubclass(kind, ModuleType) or _is_ours(kind):
        return ()
    return [*_items(value), *attributes_of(value).items(), *_slots(value), ("class", kind)]


def _values(value: Any) -> Iterable[Any]:
    return list(itertools.islice(value.values(), _MOST_RECORDS)) if type(value) is dict else [value]


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents


def _keywords(function: FunctionType) -> Parts:
    return [*(function.__kwdefaults__ or {}).items(), *vars(function).items()]


def _class_parts(kind: type, packages: frozenset[str]) -> Parts:
    package = str(kind.__module__).partition(".")[0]
    # A tensor's class alone has hundreds of parts, and none is the user's.
    if _is_ours(kind) or package == "torch" or package in sys.stdlib_module_names:
        return ()
    parts = vars(kind).items()
    if not is_users(kind.__module__, packages):  # a library's class may hold a generator too
        parts = {name: part for name, part in parts if type(part) is not FunctionType}.items()
    own = [(name, part) for name, part in parts if not name.startswith("__") or callable(part)]
    return [*own, *((base.__name__, base) for base in kind.__bases__)]


def _is_ours(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in ("batchwell", "batchwell_service")


def _items(value: Any) -> Parts:
    items: Iterator[tuple[Any, Any]]
    if issubclass(type(value), dict):
        keyed = enumerate(dict.items(value))
        items = ((key if type(key) in (str, int) else place, part) for place, (key, part) in keyed)
    elif base := next((each for each in _SEQUENCES if issubclass(type(value), each)), None):
        items = enumerate(base.__iter__(value))
    else:
        return ()
    first = list(itertools.islice(items, _MOST_RECORDS))
    objects = [part for _, part in first if not _is_data(type(part))]
    if any(callable(each) or hasattr(type(each), "__getitem__") for each in objects):
        return [*first, *items]  # transforms or datasets
    return [*first, *itertools.islice(items, _MOST_PLAIN_OBJECTS if objects else 0)]


def _is_data(kind: type) -> bool:
    return issubclass(kind, (*_LEAVES, *_SEQUENCES, dict)) or hasattr(kind, "__array_priority__")


def _slots(value: Any) -> Iterator[tuple[str, Any]]:
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(value)
