"""Photos with Ultralytics' pose labels."""

from batchwell_service.sources.yolo.source import YoloSource

__all__ = ["YoloSource"]
