"""Files on a disk, in object storage or on a web server, behind one protocol."""

from pathlib import Path

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import Url
from batchwell_service.data.storage.base import Entry, Files, Store
from batchwell_service.data.storage.disk import DiskStore


def open_store(root: Path | Url, is_patient: bool = False) -> Store:
    """A patient store waits out a server's troubles, as a scan must. Close it afterwards."""
    if isinstance(root, Path):
        return DiskStore(root)
    try:
        from batchwell_service.data.storage.remote import RemoteStore

        return RemoteStore(root, is_patient)
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"reading {root} needs the package {error.name}; install 'batchwell[remote]'"
        ) from None


__all__ = ["Entry", "Files", "Store", "open_store"]
