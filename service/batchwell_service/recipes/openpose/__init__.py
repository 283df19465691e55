"""Bottom-up pose samples: heatmaps, part affinity fields and an ignore mask."""

from batchwell_service.recipes.openpose.recipe import OpenPoseRecipe

__all__ = ["OpenPoseRecipe"]
