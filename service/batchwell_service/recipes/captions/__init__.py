"""Image features with tokenised captions, for retrieval models of the SCAN family."""

from batchwell_service.recipes.captions.recipe import CaptionsRecipe

__all__ = ["CaptionsRecipe"]
