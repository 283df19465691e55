"""Moves up and down from a path or a URL."""

import os
from pathlib import Path

from batchwell_service.base.options import Url

Location = Path | Url


def below(location: Location, name: str) -> Location:
    if isinstance(location, Path):
        return location / name
    address, query = _parted(location)
    return Url(f"{address}/{name}{query}")


def above(location: Location) -> tuple[Location | None, str]:
    """The folder that holds it, if there is one, and its name there."""
    if isinstance(location, Path):
        path = Path(os.path.abspath(location))
        return path.parent if path.name else None, path.name
    address, query = _parted(location)
    folder, _, name = address.rpartition("/")
    return (Url(folder + query), name) if "://" in folder else (None, "")


def _parted(url: Url) -> tuple[str, str]:
    address, mark, query = url.root.partition("?" if url.root.startswith("http") else "\0")
    return address.rstrip("/"), mark + query
