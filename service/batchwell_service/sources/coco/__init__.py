"""Photos with a COCO-format annotation file."""

from batchwell_service.sources.coco.source import CocoSource

__all__ = ["CocoSource"]
