"""The pipelines file, and the assembly of a source, a recipe and transforms."""

from batchwell_service.pipeline.blueprint import Blueprint
from batchwell_service.pipeline.opened import Pipeline, Variant

__all__ = ["Blueprint", "Pipeline", "Variant"]
