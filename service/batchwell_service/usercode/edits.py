"""Notices when a worker process runs or reads a file of code that was edited after the start.

An edit alone does no harm, since Python keeps what it has imported.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchwell.wire.errors import Changed
from batchwell_service.usercode.fingerprints import file_digest

ADVICE = "to use the new code, run `batchwell reload` or start again, and make a new loader"


def edited_file(digests: Mapping[str, str]) -> str | None:
    """The first of these files whose digest is another now, or that is gone."""
    for path, digest in digests.items():
        if not os.path.isfile(path) or file_digest(Path(path)) != digest:
            return path
    return None


def refuse_edited(digests: Mapping[str, str]) -> None:
    if path := edited_file(digests):
        raise edit_error(path)


def edit_error(path: str) -> Changed:
    return Changed(f"{path} was edited, so a new process would run other code")


class EditWatch:
    def __init__(self, digests: Mapping[str, str]) -> None:
        """`digests` has each file's real path, and its digest at the start."""
        self._digests, self._names = digests, {os.path.basename(path) for path in digests}
        self._unchanged: dict[str, tuple[int, int]] = {}
        self._edited: str | None = None
        self._is_checking = False
        if digests:
            sys.addaudithook(self._hear)

    def refuse_if_edited(self) -> None:
        if self._edited:
            raise Changed(
                f"{self._edited} was edited after the start, and a worker has only now loaded "
                f"it; {ADVICE}"
            )

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        # A module counts when it runs: tracebacks open it too, and a .pyc can stand in for it.
        if event == "exec":
            self._check(getattr(arguments[0], "co_filename", ""))
        elif event == "open" and not isinstance(arguments[0], int):
            path = os.fsdecode(arguments[0])
            if not path.endswith(".py"):
                self._check(path)

    def _check(self, path: str) -> None:
        if self._is_checking or not (os.path.basename(path) in self._names or os.path.islink(path)):
            return
        if (path := os.path.realpath(path)) not in self._digests:
            return
        self._is_checking = True
        try:
            status = os.stat(path)
            if self._unchanged.get(path) != (stamp := (status.st_size, status.st_ctime_ns)):
                if file_digest(Path(path)) == self._digests[path]:
                    self._unchanged[path] = stamp
                else:
                    self._edited = path
        except OSError:  # the user's code is about to meet the same error
            pass
        finally:
            self._is_checking = False
