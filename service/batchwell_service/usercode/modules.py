"""Tells the user's modules from libraries."""

import functools
import sys
import sysconfig
from pathlib import PurePath
from typing import Any

NOT_THE_USERS = {"batchwell", "batchwell_service", *sys.stdlib_module_names}
_PYTHONS_FOLDER = sysconfig.get_path("stdlib")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


@functools.lru_cache(4096)
def is_installed(file: str) -> bool:
    path = PurePath(file)
    is_pythons = path.is_relative_to(_PYTHONS_FOLDER)
    return is_pythons or not _LIBRARY_FOLDERS.isdisjoint(path.parts)


def attributes_of(value: object) -> dict[str, Any]:
    """Asks it nothing, since a module that loads lazily would then load."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def file_of(module: object) -> str | None:
    file = attributes_of(module).get("__file__")
    return file if isinstance(file, str) else None


def is_users(name: object, packages: frozenset[str] = frozenset()) -> bool:
    """Whether a module of this name is imported and no library. `packages` are no libraries."""
    if not isinstance(name, str) or (top := name.partition(".")[0]) in NOT_THE_USERS:
        return False
    if name == "__main__" and name in packages:  # a notebook has no file
        return True
    file = file_of(sys.modules.get(name))
    return file is not None and (top in packages or not is_installed(file))
