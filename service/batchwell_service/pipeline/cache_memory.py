"""Finds or makes a pipeline's cache memory, which all of a machine's workers share.

The memory has no name, so it is freed with its last user, even after kill -9. Users find each
other through a list in the cache folder, and open each other's descriptors through /proc.
"""

import contextlib
import os
import socket
from pathlib import Path
from typing import IO

import filelock

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.machine import usable_memory
from batchwell_service.base.memory_file import memory_file
from batchwell_service.data.index import LOCAL
from batchwell_service.pipeline.opened import Pipeline


def cache_memory(pipeline: Pipeline) -> IO[bytes] | None:
    size = pipeline.spec.entry.cache
    if not size or not pipeline.can_cache:
        return None
    if size > (limit := usable_memory()):
        raise InvalidInput(
            f"{pipeline.spec.where}.cache is {size / 1e9:.1f}GB, but this machine has "
            f"{limit / 1e9:.1f}GB of memory; lower it"
        )
    # A file that was rewritten at the same size shows only in the index's local arrays.
    stamps = [
        each[key] for each in pipeline.indexes for key in each.arrays if key.startswith(LOCAL)
    ]
    # The queue knows no paths, and two folders may differ in nothing else but their pixels.
    places = pipeline.blueprint.source.settings()
    name = f"batchwell-cache-{fingerprint(pipeline.queue, size, places, *stamps)}"
    if pipeline.cache_dir:
        with contextlib.suppress(OSError):
            return _shared(name, size, pipeline.cache_dir.expanduser() / "users")
    return _fresh(name, size)


def _shared(name: str, size: int, folder: Path) -> IO[bytes]:
    folder.mkdir(exist_ok=True)
    users = folder / f"{name}-{socket.gethostname()}"
    with filelock.FileLock(f"{users}.lock", timeout=5):
        users.touch()
        links = [
            link for link in users.read_text(errors="replace").split() if _leads_to(link, name)
        ]
        memory = next(filter(None, (_opened(link, name) for link in links)), None)
        memory = memory or _fresh(name, size)
        users.write_text("\n".join([*links, f"/proc/{os.getpid()}/fd/{memory.fileno()}"]))
    return memory


def _leads_to(link: str, name: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return os.readlink(link) == f"/memfd:{name} (deleted)"
    return False


def _opened(link: str, name: str) -> IO[bytes] | None:
    with contextlib.suppress(OSError):
        file = open(link, "r+b", buffering=0)  # noqa: SIM115
        # Its process may have ended since, and its number have gone to another.
        if _leads_to(f"/proc/self/fd/{file.fileno()}", name):
            return file
        file.close()
    return None


def _fresh(name: str, size: int) -> IO[bytes]:
    memory = memory_file(name)
    memory.truncate(size)
    return memory
