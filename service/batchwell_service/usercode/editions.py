"""Lets a running service import the user's code again after an edit."""

import linecache
import os
import sys

from batchwell_service.usercode.fingerprints import Digests
from batchwell_service.usercode.modules import NOT_THE_USERS, file_of

_NEVER_AGAIN = {*NOT_THE_USERS, "__main__"}
# A module's file -> the code that it was imported with, any of which it may refer to.
_imported_with: dict[str, Digests] = {}


def note_edition(code_files: Digests) -> None:
    for file in code_files:
        _imported_with.setdefault(file, code_files)


def forget_other_editions(code_files: Digests) -> None:
    """Has the next import run all these files anew, unless this process has them as they are."""
    names = {os.path.basename(file) for file in code_files if file.endswith(".py")}
    loaded = {
        name: path
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in _NEVER_AGAIN
        and os.path.basename(file := file_of(module) or "") in names
        and (path := os.path.realpath(file)) in code_files
    }
    if not all(_is_current(path, code_files) for path in loaded.values()):
        for name, path in loaded.items():
            del sys.modules[name]
            _imported_with.pop(path, None)
        linecache.checkcache()
    note_edition(code_files)


def _is_current(path: str, code_files: Digests) -> bool:
    then = _imported_with.get(path)
    return then is not None and all(code_files.get(file, it) == it for file, it in then.items())
