"""The built-in sources. A new one is a file here and a line in SOURCES."""

from batchwell_service.sources.base import Source

# By name, so that a process imports only what its pipelines use.
SOURCES = {
    "coco": "batchwell_service.sources.coco:CocoSource",
}

__all__ = ["SOURCES", "Source"]
