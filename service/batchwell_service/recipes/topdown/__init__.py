"""Top-down pose samples: one person each, with heatmaps or SimCC labels."""

from batchwell_service.recipes.topdown.recipe import TopDownRecipe

__all__ = ["TopDownRecipe"]
