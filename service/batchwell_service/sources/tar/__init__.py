"""WebDataset shards, indexed once and read by offset."""

from batchwell_service.sources.tar.source import TarSource

__all__ = ["TarSource"]
