"""Finds the class that a `type:` names."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchwell._errors import InvalidInput
from batchwell_service.hashing import fingerprint
from batchwell_service.options import suggest


def find_type(
    name: object, built_in: Mapping[str, str], base: type, folder: Path, where: str
) -> tuple[Any, str]:
    """The class and, if it is not built in, a fingerprint of its code."""
    if name is None:
        raise InvalidInput(f"{where}: 'type' is missing; use one of: {', '.join(built_in)}")
    if isinstance(name, str) and name in built_in:
        return _import(built_in[name]), ""
    if not isinstance(name, str) or ":" not in name:
        raise InvalidInput(f"{where}: unknown type {name!r}; {suggest(name, built_in)}")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        found = _import(name)
    except Exception as error:
        raise InvalidInput(f"{where}: cannot import {name!r}: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InvalidInput(f"{where}: {name!r} is not a subclass of {base.__name__}")
    return found, fingerprint(Path(inspect.getfile(found)).read_bytes())


def _import(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)
