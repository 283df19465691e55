"""Images in an LMDB, as BasicSR lays them out."""

from batchwell_service.sources.lmdb.source import LmdbSource

__all__ = ["LmdbSource"]
