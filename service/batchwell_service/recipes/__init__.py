"""The built-in recipes. A new one is a file here and a line in RECIPES."""

from batchwell_service.recipes.base import Recipe, RecipeOptions

SAMPLES = "samples"  # the recipe of a pipeline that names none
# By name, so that a process imports only what its pipelines use.
RECIPES = {
    "openpose": "batchwell_service.recipes.openpose.recipe:OpenPoseRecipe",
    "topdown": "batchwell_service.recipes.topdown.recipe:TopDownRecipe",
    "image": "batchwell_service.recipes.image:ImageRecipe",
    "buckets": "batchwell_service.recipes.buckets.recipe:BucketsRecipe",
    "detection": "batchwell_service.recipes.detection.recipe:DetectionRecipe",
    "captions": "batchwell_service.recipes.captions.recipe:CaptionsRecipe",
    SAMPLES: "batchwell_service.recipes.samples:SamplesRecipe",
}

__all__ = ["RECIPES", "SAMPLES", "Recipe", "RecipeOptions"]
