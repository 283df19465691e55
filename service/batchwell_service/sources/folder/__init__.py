"""Images in folders, on a disk or in object storage."""

from batchwell_service.sources.folder.source import FolderSource

__all__ = ["FolderSource"]
