"""Draws a batch, by the kinds of its fields."""
