"""Pixels: decoding, warping and colour, shared by all recipes."""
