"""The built-in sources. A new one is a file here and a line in SOURCES."""

from batchwell_service.sources.base import Source

# By name, so that a process imports only what its pipelines use.
SOURCES = {
    "coco": "batchwell_service.sources.coco.source:CocoSource",
    "yolo": "batchwell_service.sources.yolo.source:YoloSource",
    "folder": "batchwell_service.sources.folder.source:FolderSource",
    "lmdb": "batchwell_service.sources.lmdb.source:LmdbSource",
    "tar": "batchwell_service.sources.tar.source:TarSource",
    "table": "batchwell_service.sources.table.source:TableSource",
    "mix": "batchwell_service.sources.mix.source:MixSource",
    "precomp": "batchwell_service.sources.precomp:PrecompSource",
    "python": "batchwell_service.sources.python.source:PythonSource",
}

__all__ = ["SOURCES", "Source"]
