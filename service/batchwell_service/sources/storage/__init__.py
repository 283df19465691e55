"""Files on a disk, in object storage or on a web server, behind one protocol."""

from pathlib import Path

from batchwell._errors import InvalidInput
from batchwell_service.options import Url
from batchwell_service.sources.storage.base import Entry, Files, Store
from batchwell_service.sources.storage.disk import DiskStore


def open_store(root: Path | Url) -> Store:
    if isinstance(root, Path):
        return DiskStore(root)
    try:
        from batchwell_service.sources.storage.remote import RemoteStore
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"reading {root} needs the package {error.name}; install 'batchwell[remote]'"
        ) from None
    return RemoteStore(root)


__all__ = ["Entry", "Files", "Store", "open_store"]
