"""Files on a disk, in object storage or on a web server, behind one protocol."""

from pathlib import Path

from batchwell.wire.errors import InvalidInput
from batchwell_service.data.storage.ahead import Wish
from batchwell_service.data.storage.base import MISSING, Entry, Files, Store
from batchwell_service.data.storage.disk import DiskStore
from batchwell_service.data.storage.locations import Location, above, below


def open_store(root: Location, is_patient: bool = False) -> Store:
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


__all__ = ["MISSING", "Entry", "Files", "Location", "Store", "Wish", "above", "below", "open_store"]
