"""Batches of one shape each, from pictures of many."""

from batchwell_service.recipes.buckets.recipe import BucketsRecipe

__all__ = ["BucketsRecipe"]
